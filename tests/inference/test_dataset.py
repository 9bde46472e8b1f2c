import numpy as np
import pytest
import torch

from posenet.data.readers.coco import read_coco
from posenet.data.splits import load_split
from posenet.errors import UserError
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.inference.dataset import predict_table
from posenet.inference.nms import BoxNms
from posenet.inference.predictor import Predictor
from tests.support import build_settings, make_random_checkpoint, write_coco


@pytest.fixture(scope="module")
def predictor():
    checkpoint = make_random_checkpoint(imgsz=256)
    return Predictor(
        TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu")), 0, BoxNms(max_detections=3)
    )


@pytest.mark.slow
def test_poses_do_not_depend_on_batch_size(predictor, tmp_path):
    table = load_split(
        build_settings("data=synthetic", f"data.root={tmp_path}", "data.synthetic.val_images=30").data, "val"
    ).table
    assert len({predictor.get_full_roi(*size).letterbox.input_size for size in table.image_sizes.tolist()}) > 1
    results = []
    for predictor.backend.batch_size in (1, 8):
        results.append(predict_table(predictor, table))
    assert np.abs(results[0].keypoints[0] - results[0].keypoints[3]).max() > 5
    assert np.abs(results[0].keypoints - results[1].keypoints).max() < 0.05


def test_mismatched_skeleton_is_rejected(predictor, tmp_path):
    with pytest.raises(UserError, match="model's keypoints"):
        predict_table(predictor, read_coco(write_coco(tmp_path, names=[f"p{i}" for i in range(17)]), tmp_path))
