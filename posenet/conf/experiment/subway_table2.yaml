title: "Subway paper, table 2: the full and the lightweight model at two sizes"
shared: recipe=subway_paper nms=box
rows:
  baseline_640: model=yolov8 imgsz=640
  subway_640: model=subway imgsz=640
  subway_320: model=subway imgsz=320
  lite_640: model=subway_lite scale=n imgsz=640
  lite_320: model=subway_lite scale=n imgsz=320
published:
  baseline_640: {AP50: 86.2}
  subway_640: {AP50: 88.3}
  subway_320: {AP50: 87.9}
  lite_640: {AP50: 87.3}
  lite_320: {AP50: 87.0}
published_note: They are probably box AP, under the ultralytics protocol.
