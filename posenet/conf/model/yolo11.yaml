# @package _global_
# YOLO11-Pose. It is in neither paper, and is included for its published weights.
defaults:
  - override /backbone: yolo11
  - _self_

family: yolo11
scale: s
