# YOLOv8's head, with keypoints refined by a heatmap per keypoint.
name: heatmap
