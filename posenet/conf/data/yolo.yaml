# A YOLO pose directory.
name: yolo
file: null  # its data.yaml
train_on_backgrounds: true  # also train on images without annotations
categories: null # names or numbers of classes; by default all
skip_bad: false  # skip invalid images instead of stopping
skeleton: null   # coco, crowdpose, wholebody or a list of names: the keypoint names, in order
flip: null       # each keypoint's flip index; by default derived from the names
sigmas: null     # one number, or one per keypoint; by default kpt_oks_sigmas, a preset's, or else 0.067
val_share: 0.1   # fraction of the images to hold out if there is no validation split
val_seed: 0
reader_version: 2  # 1 reads labels as posenet 0.5 did, and is set for the runs that it stored
