title: "EE-YOLOv8, table 5: box losses"
shared: recipe=ee_paper nms=box
rows:
  baseline: box_loss=ciou
  diou: box_loss=diou
  siou: box_loss=siou
  wiou: box_loss=wiou_v3
published:
  baseline: {AP50: 85.7, AP: 59.8}
  wiou: {AP50: 86.0, AP: 59.9}
published_note: >-
  They are pose AP, probably under the ultralytics protocol. The paper's text calls its baseline YOLOv8m-Pose, but its
  figures fit scale s.
