"""The script that test_distributed.py runs under torchrun. One launch serves all of its tests."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from posenet.checkpoints.storage import load_checkpoint
from posenet.data.readers.coco import read_coco
from posenet.inference.nms import BoxNms
from posenet.training import distributed
from posenet.training.trainer import Trainer
from posenet.training.validation import ValidationBackend, run_validation
from tests.losses.support import build_criterion
from tests.support import run_command


def score_model(model, labels):
    checkpoint = load_checkpoint(model)
    criterion = build_criterion(checkpoint.network)
    backend = ValidationBackend(checkpoint.network, checkpoint.info, torch.device("cpu"))
    backend.batch_size = 1
    return run_validation(backend, criterion, read_coco(labels, labels.parent), 1e-6, BoxNms(), torch.zeros(()))


def main(directory, model, overrides):
    run_epoch, report = Trainer._run_epoch, {}

    def run_and_record_epoch(trainer, epoch, *arguments):
        if (epoch, arguments[1].directory.name) == (1, "interrupted") and not report.get("stopped"):
            report["stopped"] = True
            raise KeyboardInterrupt
        run_epoch(trainer, epoch, *arguments)
        report["weights"] = [tensor.double().sum().item() for tensor in trainer.step.network.state_dict().values()]
        report["instance_count"] = len(trainer.batches.make_batch(epoch, 0).targets.batch_indices)

    with (
        distributed.join_process_group("cpu"),
        mock.patch.object(Trainer, "_run_epoch", run_and_record_epoch),
        mock.patch.object(distributed, "join_process_group"),
    ):
        run_command("train", *overrides)
        try:
            run_command("train", *overrides, "out=interrupted")
        except SystemExit:
            distributed.gather_values(None)
            run_command("train", "resume=interrupted")
        report["scores"] = [score_model(model, directory / name / "labels.json") for name in ("three", "one")]
    (directory / f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path.cwd(), Path(sys.argv[1]), sys.argv[2:])
