name: yolo26
