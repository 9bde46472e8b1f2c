# Box NMS, in which each kept detection is averaged with the candidates that it suppresses.
name: consensus
iou: 0.7
max_detections: null  # per image; by default 5,000, or in evaluation a limit derived from the data
