# @package _global_
defaults:
  - yolov8
  - _self_
  - override /nms: box  # as the paper decodes

epochs: 100
batch: 32
imgsz: 320
