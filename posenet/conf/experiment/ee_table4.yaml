title: "EE-YOLOv8, table 4: necks"
shared: recipe=ee_paper nms=box
rows:
  baseline: neck=pan
  bifpn: neck=bifpn
  gfpn: neck=gfpn
  efpn: neck=efpn
  deep_pan: neck=pan neck.rounds=6  # not in the paper: a PAN of about EFPN's FLOPs
published:
  baseline: {AP50: 85.7, AP: 59.8}
  efpn: {AP50: 88.1, AP: 64.9}
published_note: >-
  They are pose AP, probably under the ultralytics protocol. The paper's text calls its baseline YOLOv8m-Pose, but its
  figures fit scale s.
