title: "EE-YOLOv8, table 2: beside YOLOv8 s and m"
shared: recipe=ee_paper nms=box
rows:
  baseline: model=yolov8
  yolov8m: model=yolov8 scale=m
  ee_yolov8: model=ee_yolov8
published:
  baseline: {AP50: 85.7, AP: 59.8}
  ee_yolov8: {AP50: 89.0, AP: 65.6}
published_note: >-
  They are pose AP, probably under the ultralytics protocol. The paper's text calls its baseline YOLOv8m-Pose, but its
  figures fit scale s.
