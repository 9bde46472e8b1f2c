# @package _global_
# For trying an experiment in minutes, on data=synthetic_easy.
defaults:
  - quick
  - _self_

imgsz: 96
epochs: 5

augment:
  mosaic: 0.0
  final_epochs_without_mosaic: 0
  scale: 0.15
