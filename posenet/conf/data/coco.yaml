name: coco
root: datasets/coco
train:
  annotations: ${data.root}/annotations/person_keypoints_train2017.json
  images: ${data.root}/train2017
val:
  annotations: ${data.root}/annotations/person_keypoints_val2017.json
  images: ${data.root}/val2017
train_on_backgrounds: false  # YOLOv8 and both papers exclude images without annotations
skip_bad: false
flip: null
sigmas: null
