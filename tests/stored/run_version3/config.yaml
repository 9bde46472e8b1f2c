format_version: 3
choices:
  model: yolo26
  recipe: default
  data: synthetic_easy
  nms: auto
  term: pull
  pose_loss: oks
  box_loss: ciou
  assigner: task_aligned
  block: none
  mfeb: disabled
  hferb: disabled
  ortho: disabled
  dwr: disabled
  head: yolo26
  neck: pan
  backbone: yolo26
init: null
teacher: null
freeze: []
seed: 0
device: auto
amp: true
compile: false
workers: null
val_every: 1
conf: 0.001
terms:
  pull: {}
gains:
  box: 7.5
  cls: 0.5
  dfl: 1.5
  pose: 12.0
  visibility: 1.0
  teacher: 6.0
  teacher_maps: 6.0
  pull: 24.0
loss_sigmas: null
blocks:
  dwr: ${dwr}
  ortho: ${ortho}
  hferb: ${hferb}
  mfeb: ${mfeb}
  block: ${block}
backbone:
  name: yolo26
neck:
  name: pan
  rounds: 1
head:
  name: yolo26
dwr:
  name: null
ortho:
  name: null
hferb:
  name: null
mfeb:
  name: null
block:
  name: null
assigner:
  name: task_aligned
  top_k: 10
  score_power: 0.5
  overlap_power: 6.0
box_loss:
  name: ciou
pose_loss:
  name: oks
nms:
  name: auto
  iou: 0.7
  max_detections: 300
data:
  name: synthetic
  root: datasets/synthetic
  train_on_backgrounds: true
  flip: null
  sigmas: null
  synthetic:
    seed: 0
    train_images: 4
    val_images: 2
    scene:
      size: 192
      max_people: 2
      heights:
      - 0.6
      - 0.95
      bend: 0.6
      back_views: 0.0
      clutter: 10
      obstacles: 1
imgsz: 64
epochs: 1
batch: 4
optimizer:
  name: muon
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.05
  nominal_batch: null
  max_gradient_norm: 10.0
schedule:
  final_lr_share: 0.01
  decay_by_batch: true
  full_lr_steps: 400
  warmup_epochs: 0
  warmup_min_batches: 0
  warmup_run_share: 0.05
  warmup_bias_lr: 0.0
  warmup_momentum: 0.8
average:
  decay: 0.9999
  ramp_steps: 2000
  ramp_run_share: 0.3
  batch_norm_momentum: null
labels:
  box_only_people: true
  ignore_crowds: true
augment:
  mosaic: 1.0
  final_epochs_without_mosaic: 10
  scale: 0.5
  shrink: 0.1
  shrink_to: 0.25
  crop: 1.0
  focus: 0.0
  shift: 0.1
  transforms:
  - rotate
  - hsv
  - flip
  - flip_vertical
  options: {}
  rotate: 30
  flip: 0.5
  flip_vertical: 0.0
  hue: 0.015
  saturation: 0.7
  value: 0.4
  full_strength_epochs: 15
loaded:
  lr_share: 0.01
  at_full_rate: []
  update_statistics: null
family: yolo26
scale: 'n'
