# @package _global_
# Fine-tunes init= weights for small instances on a few hundred images. The frozen layers would overfit on so few.
defaults:
  - finetune
  - _self_

epochs: 24
val_every: 24
freeze: [backbone, neck, head.stride16.box, head.stride32.box, head.keypoints]

loaded:
  lr_share: 0.1
  at_full_rate: [head.classes]

schedule:
  decay_by_batch: true

labels:
  box_only_people: true
  ignore_crowds: true

augment:
  shrink: 0.5
  crop: 0.6
