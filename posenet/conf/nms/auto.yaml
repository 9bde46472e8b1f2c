# Consensus, or none for a file that has only a one-to-one head.
name: auto
iou: 0.7
max_detections: null  # per image; by default 5,000, or in evaluation a limit derived from the data
