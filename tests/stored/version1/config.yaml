format_version: 1
choices:
  model: subway_lite
  recipe: default
  data: synthetic_easy
  nms: box
  pose_loss: oks
  box_loss: ciou
  assigner: task_aligned
  mfeb: enabled
  hferb: enabled
  ortho: enabled
  dwr: enabled
  neck: pan
  backbone: c2f
init: null
freeze: []
seed: 0
device: auto
amp: true
workers: null
val_every: 1
conf: 0.001
gains:
  box: 7.5
  cls: 0.5
  dfl: 1.5
  pose: 12.0
  visibility: 1.0
blocks:
  dwr: ${dwr}
  ortho: ${ortho}
  hferb: ${hferb}
  mfeb: ${mfeb}
backbone:
  name: c2f
neck:
  name: pan
  rounds: 1
dwr:
  name: dwr
  site: backbone.p2
ortho:
  name: ortho
  site: neck.p4
  reduction: 16
hferb:
  name: hferb
  site: neck.p3
mfeb:
  name: mfeb
  site: backbone.p4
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
  name: box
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
batch: 16
optimizer:
  name: sgd
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005
  nominal_batch: 64
  max_gradient_norm: 10.0
schedule:
  final_lr_share: 0.01
  warmup_epochs: 3
  warmup_min_batches: 100
  warmup_run_share: 0.0
  warmup_bias_lr: 0.1
  warmup_momentum: 0.8
average:
  decay: 0.9999
  ramp_steps: 2000
  ramp_run_share: null
loaded:
  lr_share: 1.0
  update_statistics: true
augment:
  mosaic: 1.0
  final_epochs_without_mosaic: 10
  scale: 0.5
  shift: 0.1
  flip: 0.5
  hue: 0.015
  saturation: 0.7
  value: 0.4
family: yolov8
scale: 'n'
