# @package _global_
# YOLO26-Pose. Its second head predicts with nms=none.
defaults:
  - override /backbone: yolo26
  - override /head: yolo26
  - _self_

family: yolo26
scale: s
