"""Snapping: moving each regressed keypoint to the nearby peak of its heatmap. `xp` is NumPy or torch.

The ONNX backend imports this module, so it must not import torch.
"""

from types import ModuleType
from typing import Any

Array = Any
HEATMAP_STRIDE = 4
# An image's top anchor points are snapped, and all others above MIN_SNAPPED_SCORE. An instance has about ten.
SNAPPED_ANCHOR_COUNT, MIN_SNAPPED_SCORE = 512, 0.02
PRIOR_STD = 0.1  # of a regressed keypoint, relative to the square root of its box's area
# Exponents are clipped, because underflow is slow. Far below its peak a heatmap is then flat, and shifts no keypoint.
MAX_HEATMAP_EXPONENT, MAX_PRIOR_EXPONENT = 16, 32
MASKED_LOGIT_OFFSET = 1e4  # excludes a value from a maximum or a softmax, and is finite in FP16
MIN_POSTERIOR_MASS = 1e-10  # a keypoint outside the image has less, and is not shifted


def count_snapped_anchors(scores: Array) -> int:
    """Return how many of an image's top anchor points to snap, given their (N, C) NumPy `scores`."""
    return max(SNAPPED_ANCHOR_COUNT, int((scores.max(1) > MIN_SNAPPED_SCORE).sum()))


def has_unsnapped_anchors(scores: Array) -> bool:
    """Return whether more than SNAPPED_ANCHOR_COUNT anchor points need snapping."""
    return count_snapped_anchors(scores) > SNAPPED_ANCHOR_COUNT


def snap_keypoints_in_chunks(
    xp: ModuleType, heatmaps: Array, boxes: Array, keypoints: Array, valid_mask: Array | None = None
) -> Array:
    """Return the result of `snap_keypoints`, with peak memory that is independent of the anchor point count."""
    chunks = (slice(start, start + SNAPPED_ANCHOR_COUNT) for start in range(0, boxes.shape[1], SNAPPED_ANCHOR_COUNT))
    snapped = [snap_keypoints(xp, heatmaps, boxes[:, chunk], keypoints[:, chunk], valid_mask) for chunk in chunks]
    return xp.concat(snapped, axis=1)


def snap_keypoints(
    xp: ModuleType, heatmaps: Array, boxes: Array, keypoints: Array, valid_mask: Array | None = None
) -> Array:
    """Return (B, N, K, 3) `keypoints`, each moved to the mean of its (B, K, H, W) heatmap times a Gaussian prior.

    The prior, centered on the keypoint, keeps it on its instance. It is separable, so the sums are matrix products.
    Confidence decreases with the posterior variance: by half for a flat heatmap. Pixels where the (B, 1, H, W)
    `valid_mask` is 0 are excluded.
    """
    if valid_mask is not None:
        heatmaps = heatmaps + (valid_mask - 1) * MASKED_LOGIT_OFFSET
    likelihoods = xp.exp((heatmaps - xp.amax(heatmaps, (2, 3))[..., None, None]).clip(min=-MAX_HEATMAP_EXPONENT))
    if valid_mask is not None:
        likelihoods = likelihoods * valid_mask
    areas = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    prior_variances = (PRIOR_STD**2 * areas).clip(min=HEATMAP_STRIDE**2)[:, None, :, None]

    def compute_prior(axis: int) -> tuple[Array, Array]:
        """Return each heatmap pixel's offset from the keypoint along `axis`, and its prior, as (B, K, N, size)."""
        centers = (xp.arange(heatmaps.shape[3 - axis], dtype=xp.float32, device=heatmaps.device) + 0.5) * HEATMAP_STRIDE
        offsets = centers - keypoints[..., axis].mT[..., None]
        return offsets, xp.exp(-(offsets * offsets / (2 * prior_variances)).clip(max=MAX_PRIOR_EXPONENT))

    (dx, prior_x), (dy, prior_y) = compute_prior(0), compute_prior(1)
    marginal_x, marginal_y = (prior_y @ likelihoods) * prior_x, (prior_x @ likelihoods.mT) * prior_y
    mass = marginal_x.sum(3).clip(min=MIN_POSTERIOR_MASS)
    weighted_x, weighted_y = marginal_x * dx, marginal_y * dy
    shift_x, shift_y = weighted_x.sum(3) / mass, weighted_y.sum(3) / mass
    variance = ((weighted_x * dx).sum(3) + (weighted_y * dy).sum(3)) / mass - shift_x * shift_x - shift_y * shift_y
    sharpness = 1 / (1 + variance.clip(min=0) / (2 * prior_variances[..., 0]))
    x, y, confidence = (keypoints[..., column] for column in range(3))
    return xp.stack([x + shift_x.mT, y + shift_y.mT, confidence * sharpness.mT], 3)
