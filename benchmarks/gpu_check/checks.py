"""Each fast path against the eager one. A check returns a sentence with what it measured, or raises."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from inputs import build_settings
from rival import CHECKOUT

import posenet
from posenet.checkpoints.storage import load_checkpoint
from posenet.data.loader import Batch
from posenet.inference.backends.runtimes import import_onnxruntime
from posenet.system.cuda_graphs import WARM_UP_CALLS
from posenet.training.builder import build_trainer
from posenet.training.trainer import Trainer

# Accumulation, Wise-IoU's state and a smaller last batch all take part.
SMALL_RUN = [
    *("scale=n", "imgsz=96", "batch=4", "epochs=4", "workers=0", "box_loss=wiou_v3", "optimizer.nominal_batch=8"),
    *("optimizer.lr=0.0005", "data=synthetic_easy", "data.synthetic.train_images=18", "data.synthetic.val_images=4"),
]
MODEL_OVERRIDES = ["model=ee_yolov8", "model=subway", "model=yolo26", "model=yolo11 head=heatmap term=pull"]


def build_small_trainer(inputs, *options, resume_from=None):
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a fault
    return build_trainer(build_settings(*SMALL_RUN, f"device={inputs.device}", *options), None, resume_from)


def record_losses(trainer, epoch_count):
    """Train, and return the (steps, terms) losses."""
    rows = []
    for number in range(epoch_count * trainer.batches.batches_per_epoch):
        trainer.step(trainer.batches[number], number)
        rows.append(list(trainer.step.meter.read().means.values()))
    return np.array(rows)


def assert_relatively_close(actual, expected, tolerance):
    difference = np.abs(actual / expected - 1).max()
    assert difference < tolerance, f"they differ by {difference:.2g}, over {tolerance}:\n{actual}\n{expected}"
    return f"{difference:.1g}"


def compute_ema_displacement(trainer, initial_weights):
    pairs = zip(trainer.step.ema.network.parameters(), initial_weights, strict=True)
    return torch.cat([(weight - initial).flatten() for weight, initial in pairs])


def compare_steps(eager, fast):
    """Rounding errors grow until an anchor is assigned differently, so only the first losses must be close."""
    initial_weights = [weight.clone() for weight in eager.step.ema.network.parameters()]
    expected, actual = (record_losses(trainer, WARM_UP_CALLS + 1) for trainer in (eager, fast))
    first = assert_relatively_close(actual[0], expected[0], 1e-3)
    mean = assert_relatively_close(actual.mean(0), expected.mean(0), 0.05)
    displacements = [compute_ema_displacement(trainer, initial_weights) for trainer in (eager, fast)]
    cosine = torch.cosine_similarity(*displacements, 0).item()
    assert cosine > 0.9, f"the EMA moved in another direction: the cosine is {cosine:.3f}"
    return f"first losses within {first}, means of {len(actual)} steps within {mean}; the EMA's cosine is {cosine:.3f}"


def assert_captured(step):
    assert step.backward.graphs and step.update.graphs, "the step was not captured"


def check_compiled_steps(inputs):
    options = ("amp=false", "optimizer.name=sgd")
    eager, compiled = (
        build_small_trainer(inputs, *options, "graphs=false"),
        build_small_trainer(inputs, *options, "compile=true"),
    )
    summary = compare_steps(eager, compiled)
    assert compiled.step.losses.compiled, "the step was not compiled"
    if inputs.device == "cuda":
        assert_captured(compiled.step)
    return summary


def check_replayed_steps(inputs):
    """Compare graph replays with eager steps, using Muon and no compiler. Then force an overflow inside a replay."""
    eager, graphed = (
        build_small_trainer(inputs, "amp=false", "graphs=false"),
        build_small_trainer(inputs, "amp=false", "graphs=true"),
    )
    summary, step = compare_steps(eager, graphed), graphed.step
    assert_captured(step)
    step.finish_epoch()
    weights_before, batch = [weight.clone() for weight in step.network.parameters()], graphed.batches[0]
    batch.targets.keypoints[..., :2] = torch.nan
    step(batch, 0)
    step.finish_epoch()
    assert step.pop_skipped_count() == 1 and all(map(torch.equal, step.network.parameters(), weights_before))
    return f"{summary}; an overflow changed no weight"


def check_captured_models(inputs):
    for overrides in MODEL_OVERRIDES:
        trainer = build_small_trainer(inputs, "graphs=true", *overrides.split())
        assert np.isfinite(record_losses(trainer, 4)).all(), f"{overrides} has a non-finite loss"
        assert_captured(trainer.step)
    return f"{', '.join(MODEL_OVERRIDES)}, with finite losses"


def check_uploads(inputs):
    """Compare batches that are uploaded behind a busy device, while their memory is reused, with the host's."""
    trainer = build_small_trainer(inputs)
    on_host, on_device = (replace(trainer.batches, should_defer_hsv_jitter=value) for value in (False, True))
    matrix, uploaded = torch.ones(2048 if inputs.device == "cuda" else 8, 2048, device=inputs.device), []
    for batch in [on_device[number] for number in range(16)]:
        device_batch = Batch.from_tensors(*trainer.step.upload(batch.to_tensors()))
        for _ in range(10):
            matrix @ matrix.T
        uploaded.append(device_batch.get_augmented_images())
    error = max((images.cpu().float() - on_host[n].images).abs().mean().item() for n, images in enumerate(uploaded))
    assert error < 1.5, f"a batch differs by {error:.2f} grey levels on average"
    return f"{len(uploaded)} batches, each within {error:.2f} grey levels on average"


def check_replayed_predictions(inputs):
    """Compare replayed and eager predictions. Two input shapes alternate, since their graphs share memory."""
    eager, graphed = (posenet.load(inputs.weights, device=inputs.device, graphs=graphs) for graphs in (False, True))
    image, error = cv2.imread(inputs.image, cv2.IMREAD_COLOR_RGB), 0
    for index in range(4 * WARM_UP_CALLS):
        shifted = np.pad(np.roll(image, 8 * index, 1), [(0, 200 * (index % 2)), (0, 0), (0, 0)])
        expected, actual = eager(shifted), graphed(shifted)
        error = max(error, np.abs(actual.keypoints - expected.keypoints).max())
    assert len(graphed._predictor.backend.rank_outputs.graphs) == 2, "the network was not captured for both shapes"
    assert error < 0.5, f"keypoints differ by {error:.2g} px"
    return f"keypoints within {error:.2g} px"


def check_mixed_precision(inputs):
    full, mixed = (build_small_trainer(inputs, f"amp={amp}", "graphs=true") for amp in (False, True))
    expected, actual = (record_losses(trainer, 4) for trainer in (full, mixed))
    difference = assert_relatively_close(actual.mean(0), expected.mean(0), 0.1)
    skipped_count = mixed.step.pop_skipped_count()
    assert skipped_count < mixed.step.ema.updates, "every update overflowed"
    return f"{mixed.step.dtype}: means of {len(actual)} steps within {difference}; {skipped_count} updates skipped"


def check_resuming(inputs):
    """Compare a resumed run with an uninterrupted one. On a GPU sums have no fixed order, so they differ slightly."""
    complete, interrupted, run_epoch = Path("complete"), Path("interrupted"), Trainer._run_epoch

    def copy_halfway(trainer, epoch, *arguments):
        if epoch == 2 and not interrupted.exists():
            shutil.copytree(complete, interrupted)
        run_epoch(trainer, epoch, *arguments)

    complete.mkdir()
    losses = []
    for directory, resume_from in ((complete, None), (interrupted, interrupted / "last.pt")):
        trainer = build_small_trainer(inputs, "val_every=4", "graphs=true", resume_from=resume_from)
        with mock.patch.object(Trainer, "_run_epoch", copy_halfway):
            losses.append(np.array([value for key, value in trainer.run(directory)[-1].items() if "train/" in key]))
    assert len({load_checkpoint(path / "last.pt").training["updates"] for path in (complete, interrupted)}) == 1
    difference = assert_relatively_close(*losses, 0.05 if inputs.device == "cuda" else 1e-12)
    return f"the last epoch's losses are within {difference}"


def check_accuracy(inputs):
    def compute_average_precision(model, device):
        scores = posenet.evaluate(model, data=inputs.data, device=device, imgsz=min(inputs.imgsz * 2, 640))
        return 100 * scores["coco"]["keypoints"]["AP"]

    model, device, note = inputs.weights, inputs.device, ""
    if inputs.exported:
        model = posenet.export(inputs.weights, out="model.onnx", precision="fp16")
        if "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
            device, note = "cpu", "; ONNX Runtime has no CUDA provider here, so the file ran on the CPU"
    actual, expected = compute_average_precision(model, device), compute_average_precision(inputs.weights, "cpu")
    assert abs(actual - expected) < 0.5 and expected > 0, f"AP is {actual:.2f}, and {expected:.2f} on the CPU"
    return f"AP {actual:.2f}, and {expected:.2f} in float32 on the CPU{note}"


def check_commands(inputs):
    """Run the README's three commands as processes, on real photos."""

    def run_command(name, *options):
        command = [sys.executable, CHECKOUT / f"{name}.py", *options]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(result.stdout, flush=True)
        assert result.returncode == 0, f"{name}.py exited with status {result.returncode}"
        return result.stdout

    device = f"device={inputs.device}"
    sizes = [f"imgsz={inputs.imgsz}", "batch=8", "epochs=3", "workers=2", "val_every=3"]
    log = run_command(
        "train", "model=ee_yolov8", f"data.root={inputs.coco_root}", "compile=true", "out=run", device, *sizes
    )
    assert "compile:" not in log and "graphs:" not in log, "the step fell back to eager execution"
    run_command("evaluate", "ckpt=run/best.pt", device)
    run_command("export", "ckpt=run/best.pt")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    first, last = (sum(value for key, value in row.items() if "train/" in key) for row in (rows[0], rows[-1]))
    assert last < first, f"the loss rose from {first:.2f} to {last:.2f}"
    return f"the loss fell from {first:.1f} to {last:.1f} in {len(rows)} epochs"
