format_version: 4
choices:
  model: yolov8
  recipe: yolov8
  data: synthetic_easy
  nms: auto
  term: none
  pose_loss: oks
  box_loss: wiou_v3
  assigner: task_aligned
  block: none
  mfeb: disabled
  hferb: disabled
  ortho: disabled
  dwr: disabled
  head: yolov8
  neck: pan
  backbone: c2f
init: null
teacher: null
freeze: []
seed: 0
device: cpu
amp: true
compile: false
graphs: null
workers: null
val_every: 1
conf: 0.001
terms: {}
gains:
  box: 7.5
  cls: 0.5
  dfl: 1.5
  pose: 12.0
  visibility: 1.0
  teacher: 6.0
  teacher_maps: 6.0
loss_sigmas: null
blocks:
  dwr: ${dwr}
  ortho: ${ortho}
  hferb: ${hferb}
  mfeb: ${mfeb}
  block: ${block}
backbone:
  name: c2f
neck:
  name: pan
  rounds: 1
head:
  name: yolov8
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
  name: wiou
  version: 3
  alpha: 1.9
  delta: 3.0
  settle_share: 0.3
pose_loss:
  name: oks
nms:
  name: auto
  iou: 0.7
  max_detections: null
data:
  name: synthetic
  root: datasets/synthetic
  train_on_backgrounds: true
  flip: null
  sigmas: null
  synthetic:
    seed: 0
    train_images: 10
    val_images: 4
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
  name: sgd
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005
  nominal_batch: 8
  max_gradient_norm: 10.0
schedule:
  final_lr_share: 0.01
  decay_by_batch: false
  full_lr_steps: null
  warmup_epochs: 1
  warmup_min_batches: 0
  warmup_run_share: 0.0
  warmup_bias_lr: 0.1
  warmup_momentum: 0.8
average:
  decay: 0.9999
  ramp_steps: 2000
  ramp_run_share: null
  batch_norm_momentum: null
labels:
  box_only_people: false
  ignore_crowds: false
augment:
  mosaic: 1.0
  final_epochs_without_mosaic: 1
  scale: 0.5
  shrink: 0.0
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
  rotate: 0.0
  flip: 0.5
  flip_vertical: 0.0
  hue: 0.015
  saturation: 0.7
  value: 0.4
  full_strength_epochs: 0
loaded:
  lr_share: 1.0
  at_full_rate: []
  update_statistics: true
family: yolov8
scale: n
