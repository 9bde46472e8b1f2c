"""Label assignment and losses. No shape depends on tensor values, and nothing synchronizes with the host.

Axes: B images, A anchor points, C classes, K keypoints, P rows of padded targets, N slots for positives.
"""
