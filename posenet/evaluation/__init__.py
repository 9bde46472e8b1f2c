"""COCO-style scoring of detections in NumPy, independent of any model."""
