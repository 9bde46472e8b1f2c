# @package _global_
# A few epochs from init= weights: a high learning rate for new layers, and a low one for pretrained layers.
defaults:
  - quick
  - _self_

imgsz: null  # that of the weights
epochs: 3
batch: 8

optimizer:
  lr: 0.001

loaded:
  lr_share: 0.01
  update_statistics: false

schedule:
  warmup_run_share: 0.1

augment:
  final_epochs_without_mosaic: 0
