name: oks
oks: 0.5
iou: 0.9  # boxes that overlap more are merged whatever their poses
max_detections: null  # per image; by default 5,000, or in evaluation a limit derived from the data
