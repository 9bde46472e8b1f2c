name: yolo11
