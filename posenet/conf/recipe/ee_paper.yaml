# @package _global_
defaults:
  - yolov8
  - _self_
  - override /nms: box  # as the paper decodes

epochs: 500
batch: 16
imgsz: 640
optimizer:
  momentum: 0.9
