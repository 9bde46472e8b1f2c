"""Pose networks. Axes: B images, A anchor points, C classes or channels, K keypoints, H and W height and width."""
