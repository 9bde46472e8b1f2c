# Generated on first use in a directory under root, as COCO files.
name: synthetic
root: datasets/synthetic
train_on_backgrounds: true
flip: null
sigmas: null
synthetic:
  seed: 0
  train_images: 2000
  val_images: 200
  scene:
    size: 320
    max_people: 6
    heights: [0.12, 1.1]  # as fractions of the image height
    bend: 1.0             # pose variation; 0 is a neutral pose
    back_views: 0.3
    clutter: 24           # number of background shapes
    obstacles: 3          # maximum number of occluding shapes
