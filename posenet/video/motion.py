"""Motion detection by frame differencing, with which `skip_still` skips inference on unchanged frames."""

import cv2
import numpy as np

BLOCK_SIZE = 8  # in network input pixels: the finest stride. A block's mean is nearly free of sensor noise
# The threshold on a block's change, in levels of 255. It is lower where an instance would have low contrast.
MIN_THRESHOLD, MAX_THRESHOLD = 4, 28
THRESHOLD_PER_CONTRAST, THRESHOLD_PER_BRIGHTNESS = 0.6, 0.3
NEIGHBOURHOOD_SIZE = (9, 9)  # in blocks
STANDARD_DEVIATIONS_PER_MAD = 1.48


class MotionDetector:
    """Compares one source's frames with a reference frame, so that slow motion accumulates until it is detected."""

    def __init__(self, imgsz: int, refresh_seconds: float) -> None:
        self._blocks_per_side, self._refresh_seconds = imgsz // BLOCK_SIZE, refresh_seconds
        self._reference = self._thresholds = np.empty(0)
        self._reference_shape, self._expiry_time = tuple[int, ...](), 0.0

    def detect_change(self, image: np.ndarray, time: float) -> bool:
        """Return whether `image` differs from the reference, or that has expired. If so, it becomes the reference."""
        blocks = self._compute_block_means(image)
        is_comparable = image.shape == self._reference_shape and time < self._expiry_time
        if is_comparable and (cv2.absdiff(blocks, self._reference) <= self._thresholds).all():
            return False
        self._reference, self._reference_shape, self._thresholds = blocks, image.shape, _compute_thresholds(blocks)
        self._expiry_time = time + self._refresh_seconds - 1e-6
        return True

    def _compute_block_means(self, image: np.ndarray) -> np.ndarray:
        """Return each block's RGB mean over 16 sampled pixels, so that the cost is independent of the image size."""
        long_side = max(image.shape[:2])
        width, height = (max(round(side * self._blocks_per_side / long_side), 1) for side in image.shape[1::-1])
        samples = cv2.resize(image, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
        return cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA)


def _compute_thresholds(blocks: np.ndarray) -> np.ndarray:
    """Return each block's threshold, from the frame's contrast and the brightness of the block's neighbourhood.

    The contrast is a median absolute deviation (MAD), so a bright region does not raise the threshold elsewhere.
    """
    channels = blocks[::2, ::2].reshape(-1, 3).T.astype(np.int16, order="C")
    median_index = channels.shape[1] // 2  # np.median takes several times as long as sorting these few values
    deviations = np.abs(channels - np.sort(channels)[:, median_index, None])
    contrast = STANDARD_DEVIATIONS_PER_MAD * float(np.sort(deviations)[:, median_index].mean())
    brightness = np.maximum.reduce(cv2.split(cv2.blur(blocks, NEIGHBOURHOOD_SIZE)))
    thresholds = np.minimum(THRESHOLD_PER_BRIGHTNESS * brightness, THRESHOLD_PER_CONTRAST * contrast)
    return cv2.cvtColor(thresholds.clip(MIN_THRESHOLD, MAX_THRESHOLD).astype(np.uint8), cv2.COLOR_GRAY2RGB)
