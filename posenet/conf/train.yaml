# The config groups of the train command. Its other options, such as seed and init, are in config/schema.py.
# Later entries take precedence: the recipe and the model over these values, and overrides over all of them.
defaults:
  - _self_
  - backbone: c2f
  - neck: pan
  - head: yolov8
  - dwr: disabled
  - ortho: disabled
  - hferb: disabled
  - mfeb: disabled
  - block: none
  - assigner: task_aligned
  - box_loss: ciou
  - pose_loss: oks
  - term: none
  - nms: auto
  - data: coco
  - recipe: default
  - model: yolov8

terms: {}  # custom loss terms: the options of each, by its registered name
gains: {box: 7.5, cls: 0.5, dfl: 1.5, pose: 12.0, visibility: 1.0, teacher: 6.0, teacher_maps: 6.0}
loss_sigmas: null  # used only by the losses: one number, or one per keypoint; by default the skeleton's

blocks:
  dwr: ${dwr}
  ortho: ${ortho}
  hferb: ${hferb}
  mfeb: ${mfeb}
  block: ${block}
