# @package _global_
imgsz: null  # by default that of the init= weights, or else the teacher's, or else 640
epochs: 100
batch: 16

optimizer:
  name: sgd          # with Nesterov momentum; or adamw, or muon
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005
  nominal_batch: 64  # gradients are accumulated up to this batch size; null disables it
  max_gradient_norm: 10.0

schedule:
  final_lr_share: 0.01
  decay_by_batch: false  # or by epoch
  full_lr_steps: null    # a run of more steps has its learning rate divided by the cube root of the ratio
  # The warm-up is the longest of these three.
  warmup_epochs: 3
  warmup_min_batches: 100
  warmup_run_share: 0.0
  warmup_bias_lr: 0.1
  warmup_momentum: 0.8

average:
  decay: 0.9999
  ramp_steps: 2000
  ramp_run_share: null  # if set, the ramp is this fraction of the run's steps instead
  batch_norm_momentum: null  # by default each BatchNorm layer's, 0.03

labels:
  box_only_people: false  # train class and box on instances without keypoints; false treats them as background
  ignore_crowds: false    # false treats crowd regions as background

augment:
  mosaic: 1.0
  final_epochs_without_mosaic: 10
  scale: 0.5
  shrink: 0.0      # the probability of a scale factor below that range,
  shrink_to: 0.25  # down to this
  crop: 1.0        # the fraction of imgsz that a sample shows, at the same scale
  focus: 0.0       # the probability that a sample without mosaic is centred on its instances
  shift: 0.1
  transforms: [rotate, hsv, flip, flip_vertical]  # in this order, after the mosaic, scaling and translation
  options: {}      # of custom transforms, by name
  rotate: 0.0      # maximum angle in degrees, up to 180
  flip: 0.5
  flip_vertical: 0.0
  hue: 0.015
  saturation: 0.7
  value: 0.4
  full_strength_epochs: 0  # a shorter run has its scale, translation and colour jitter reduced in proportion

# The pretrained layers, which init= loaded.
loaded:
  lr_share: 1.0            # multiplier of optimizer.lr
  at_full_rate: []         # modules without that multiplier, named as for freeze=
  update_statistics: true  # update BatchNorm's running statistics
