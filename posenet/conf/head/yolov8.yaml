name: yolov8
