# @package _global_
# For runs of minutes: AdamW, no gradient accumulation, and warm-up and EMA that scale with the run's length.
defaults:
  - yolov8
  - _self_

imgsz: 192
epochs: 10

optimizer:
  name: adamw
  lr: 0.002
  momentum: 0.9
  nominal_batch: null

schedule:
  warmup_epochs: 0
  warmup_min_batches: 0
  warmup_run_share: 0.05
  warmup_bias_lr: 0.0

average:
  ramp_run_share: 0.3

augment:
  final_epochs_without_mosaic: 3
