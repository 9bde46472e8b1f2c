# One or two large, front-facing instances, which a model learns in minutes on a CPU.
defaults:
  - synthetic
  - _self_

synthetic:
  val_images: 100
  scene:
    size: 192
    max_people: 2
    heights: [0.6, 0.95]
    bend: 0.6
    back_views: 0.0
    clutter: 10
    obstacles: 1
