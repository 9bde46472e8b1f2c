title: "Subway paper, table 1: the modules added one by one"
shared: recipe=subway_paper nms=box
rows:
  baseline: ""
  dwr: dwr=enabled
  dwr_ortho: dwr=enabled ortho=enabled
  dwr_ortho_hferb: dwr=enabled ortho=enabled hferb=enabled
  subway: dwr=enabled ortho=enabled hferb=enabled mfeb=enabled
published:
  baseline: {AP50: 86.2, AP: 63.9, P: 86.5, R: 76.2}
  dwr: {AP50: 87.1, AP: 64.2, P: 86.7, R: 76.6}
  dwr_ortho: {AP50: 87.4, AP: 64.4, P: 86.9, R: 76.9}
  dwr_ortho_hferb: {AP50: 87.6, AP: 64.6, P: 87.1, R: 77.1}
  subway: {AP50: 87.7, AP: 64.7, P: 87.2, R: 77.3}
published_note: >-
  They are probably box AP, under the ultralytics protocol. The paper's "Full Configuration" row names no further module,
  and is omitted.
