# COCO keypoint files, DeepLabCut's CSV, or folders of labelme's JSON.
name: custom
train: {annotations: "", images: ""}
val: {annotations: "", images: ""}
train_on_backgrounds: true  # images with no labels to learn from
categories: null # names or ids; by default all
skip_bad: false  # leave out the images that have an error, instead of stopping
skeleton: null   # coco, crowdpose, wholebody or a list of names: what the keypoints are, in their order
flip: null       # each keypoint's mirror partner; by default from the names
sigmas: null     # one number, or one a keypoint; by default a preset's, or else 0.067
val_share: 0.1   # held out when there is no validation split
val_seed: 0
reader_version: 2  # 1 reads labels as posenet 0.5 did, and is set for the runs that it stored
