"""Heads: modules that predict boxes, scores and keypoints from feature maps. base.py defines the interface."""
