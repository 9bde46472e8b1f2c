format_version: 3
choices:
  model: yolo26
  recipe: default
  data: custom
  nms: auto
  term: pull
  pose_loss: oks
  box_loss: ciou
  assigner: pose_aligned
  block: none
  mfeb: disabled
  hferb: disabled
  ortho: disabled
  dwr: disabled
  head: yolo26
  neck: pan
  backbone: yolo26
init: /project/init.pt
teacher: null
freeze:
- backbone.stem
- backbone.stages.p2
- backbone.stages.p3
seed: 0
device: cpu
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
  oks_in_metric: 2.0
  oks_in_score: 1.0
box_loss:
  name: ciou
pose_loss:
  name: oks
nms:
  name: auto
  iou: 0.7
  max_detections: 300
data:
  name: custom
  train:
    annotations: /project/data/labels.json
    images: /project/data
  val:
    annotations: ''
    images: ''
  train_on_backgrounds: true
  categories: null
  skip_bad: false
  skeleton: null
  flip: null
  sigmas: null
  val_share: 0.1
  val_seed: 0
imgsz: 640
epochs: 1
batch: 16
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
  batch_norm_momentum: 0.3
labels:
  box_only_people: true
  ignore_crowds: true
augment:
  mosaic: 0
  final_epochs_without_mosaic: 10
  scale: 0.25
  shrink: 0
  shrink_to: 0.25
  crop: 0.8
  focus: 0.8
  shift: 0.1
  transforms:
  - rotate
  - hsv
  - flip
  - flip_vertical
  options: {}
  rotate: 0
  flip: 0.5
  flip_vertical: 0.0
  hue: 0.015
  saturation: 0.7
  value: 0.4
  full_strength_epochs: 15
loaded:
  lr_share: 0.1
  at_full_rate:
  - head
  update_statistics: true
family: yolo26
scale: 'n'
