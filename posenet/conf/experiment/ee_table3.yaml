title: "EE-YOLOv8, table 3: Wise-IoU, EMRF and EFPN in every combination"
shared: recipe=ee_paper nms=box
rows:
  baseline: ""
  wiou: box_loss=wiou_v3
  emrf: backbone=emrf
  efpn: neck=efpn
  wiou_emrf: box_loss=wiou_v3 backbone=emrf
  wiou_efpn: box_loss=wiou_v3 neck=efpn
  emrf_efpn: backbone=emrf neck=efpn
  ee_yolov8: box_loss=wiou_v3 backbone=emrf neck=efpn
published:
  baseline: {AP50: 85.7, AP: 59.8}
  wiou: {AP50: 86.0, AP: 59.9}
  efpn: {AP50: 88.1, AP: 64.9}
  ee_yolov8: {AP50: 89.0, AP: 65.6}
published_note: >-
  They are pose AP, probably under the ultralytics protocol. The paper's text calls its baseline YOLOv8m-Pose, but its
  figures fit scale s.
