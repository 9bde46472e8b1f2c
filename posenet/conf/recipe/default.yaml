# @package _global_
# The best recipe measured on short runs. Learning rate, warm-up, EMA and augmentation scale with the run's length.
defaults:
  - quick
  - _self_

imgsz: null  # by default that of the init= weights, or else the teacher's, or else 640
epochs: 100

optimizer:
  name: muon
  lr: 0.02
  weight_decay: 0.05

schedule:
  decay_by_batch: true
  full_lr_steps: 400

labels:
  box_only_people: true
  ignore_crowds: true

augment:
  final_epochs_without_mosaic: 10
  full_strength_epochs: 15
  shrink: 0.1

loaded:
  lr_share: 0.01
  update_statistics: null  # BatchNorm statistics are frozen if these layers' learning rate is at most 0.002
