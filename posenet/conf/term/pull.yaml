# @package _global_
# Each keypoint's distance from its target. The OKS loss saturates for distant keypoints, such as a new skeleton's.
terms:
  pull: {}
gains:
  pull: 24.0
