# @package _global_
# YOLOv8's network, trained so that scores reflect pose quality. Its inference cost is the same.
defaults:
  - yolov8
  - override /assigner: pose_aligned
  - _self_
