# @package _global_
# YOLOv8-Pose, the baseline of both papers.
family: yolov8
scale: s
