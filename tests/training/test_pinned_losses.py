"""Four seeded steps with mosaics give the losses that release 0.3.0 gave."""

import cv2
import numpy as np
import pytest

from posenet.training.builder import build_trainer
from tests.support import build_settings

# An epoch is one batch, so the history has each step's losses.
RUN = [
    *("scale=n", "imgsz=96", "batch=4", "epochs=4", "amp=false", "device=cpu", "optimizer.lr=0.001"),
    *("data=synthetic_easy", "data.synthetic.train_images=4", "data.synthetic.val_images=2"),
    "augment.final_epochs_without_mosaic=0",
]
SGD = "recipe=yolov8 optimizer.nominal_batch=null schedule.warmup_epochs=2 schedule.warmup_min_batches=0"
TERMS = ("box", "cls", "dfl", "pose", "visibility")
PINNED = {
    f"model=yolov8 {SGD}": [
        [5.35009, 3.55857, 4.24521, 10.757639, 0.72417],
        [6.378554, 3.603656, 4.235982, 10.827939, 0.718466],
        [5.701569, 3.568676, 4.224747, 10.894702, 0.710065],
        [5.816224, 3.556648, 4.200275, 10.448286, 0.719878],
    ],
    f"model=ee_yolov8 {SGD}": [
        [3.978737, 4.215301, 4.195992, 10.551979, 0.725152],
        [4.952405, 4.253245, 4.17318, 10.131454, 0.712365],
        [3.328795, 4.191818, 4.21043, 10.378546, 0.725696],
        [3.381684, 4.171818, 4.203508, 10.259384, 0.711359],
    ],
    f"model=subway {SGD}": [
        [5.529218, 3.617184, 4.1932, 10.766376, 0.709409],
        [6.337712, 3.635798, 4.184752, 10.928673, 0.713019],
        [5.740375, 3.624512, 4.213389, 10.948485, 0.718062],
        [5.883467, 3.582725, 4.240432, 10.477688, 0.720999],
    ],
    "model=yolov8 optimizer.name=muon": [
        [6.388979, 3.57706, 4.241085, 10.896178, 0.715966],
        [5.913446, 3.570731, 4.225026, 10.581835, 0.704355],
        [6.157969, 3.50323, 4.13642, 10.74704, 0.740092],
        [6.341774, 3.493377, 4.177007, 10.590601, 0.724379],
    ],
}
# CPUs sum in different orders. Each of up to 170 layers in a row may round by float32's 1.2e-7, and each step
# feeds the difference back through the weights, which multiplies it by up to five.
TOLERANCES = 170 * np.finfo(np.float32).eps * 5.0 ** np.arange(4)
VECTOR_WIDTH = 64  # pixels, with AVX-512


def convert_color_portably(image, code, destination=None, convert=cv2.cvtColor):
    """OpenCV's HSV2RGB truncates in whole SIMD vectors and rounds in a row's remainder. Emulate AVX-512 on any CPU."""
    if code != cv2.COLOR_HSV2RGB:
        return convert(image, code, destination)
    blocks = np.split(image, range(VECTOR_WIDTH, image.shape[1]), axis=1)
    destination[:] = np.hstack([convert(np.ascontiguousarray(block), code) for block in blocks])
    return destination


@pytest.mark.parametrize("overrides", PINNED, ids=["yolov8", "ee_yolov8", "subway", "muon"])
def test_seeded_run_reproduces_pinned_losses(overrides, tmp_path, monkeypatch):
    monkeypatch.setattr("posenet.training.optim.get_autocast_dtype", lambda _: None)  # only some CPUs have bfloat16
    monkeypatch.setattr(cv2, "cvtColor", convert_color_portably)
    monkeypatch.setattr("posenet.training.trainer.run_validation", lambda *_: {"pose/AP": 0})
    monkeypatch.setattr("posenet.training.trainer.save_checkpoint", lambda *_: None)
    history = build_trainer(build_settings(*RUN, *overrides.split(), f"data.root={tmp_path}/data")).run(tmp_path)
    for row, pinned, tolerance in zip(history, PINNED[overrides], TOLERANCES, strict=True):
        np.testing.assert_allclose([row[f"train/{term}"] for term in TERMS], pinned, rtol=tolerance)
