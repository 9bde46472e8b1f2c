name: box
iou: 0.7
max_detections: 300
