# @package _global_
defaults:
  - yolov8
  - override /backbone: emrf
  - override /neck: efpn
  - override /box_loss: wiou_v3
  - _self_
