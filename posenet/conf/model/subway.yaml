# @package _global_
defaults:
  - yolov8
  - override /dwr: enabled
  - override /ortho: enabled
  - override /hferb: enabled
  - override /mfeb: enabled
  - _self_
