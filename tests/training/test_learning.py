import pytest

from posenet.training.builder import build_trainer
from tests.support import build_settings

RUN = [
    *("scale=n", "imgsz=64", "batch=8", "epochs=10", "val_every=10", "device=cpu", "augment.full_strength_epochs=100"),
    *("data=synthetic_easy", "data.synthetic.train_images=128", "data.synthetic.val_images=32"),
    *("data.synthetic.scene.size=64", "data.synthetic.scene.max_people=1", "data.synthetic.scene.bend=0.2"),
]


@pytest.mark.slow
def test_short_run_reaches_minimum_ap_on_synthetic_validation_images(tmp_path, monkeypatch):
    monkeypatch.setattr("posenet.training.trainer.save_checkpoint", lambda *_: None)
    trainer = build_trainer(build_settings(*RUN, f"data.root={tmp_path}/data"))
    assert trainer.validate()["pose/AP"] < 0.01
    last = trainer.run(tmp_path)[-1]
    assert last["pose/AP"] > 0.15 and last["box/AP"] > 0.3
