"""Save calibrated random models, unfused and fused, and their outputs, with each given Ultralytics release.

Arguments: the releases directory, an output directory that contains images.npy, and then RELEASE:MODEL for each model.
"""

import multiprocessing
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

DILL_RELEASE = "8.2.50"  # dill is installed beside it, and the releases up to 8.3.0 then pickle with it


def write_checkpoints(releases, release, names, output_directory):
    sys.path[:0] = [str(releases / release), str(releases / DILL_RELEASE)]
    import ultralytics

    assert ultralytics.__version__ == release
    ultralytics.settings.update(sync=False)
    images = torch.from_numpy(np.load(output_directory / "images.npy"))
    for name in names:
        torch.manual_seed(0)
        model = ultralytics.YOLO(f"{name}.yaml")
        model.ckpt = {"model": model.model}  # as after loading a file
        for norm in model.model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.bias.data.fill_(1.0)
        with torch.no_grad():
            model.model.train()(images)
            for form in ("unfused", "fused"):
                if form == "fused":
                    model.model.float().fuse(verbose=False)
                # Checkpoints store FP16. Outputs use float64, because deep random networks amplify rounding errors.
                outputs = model.model.half().double().eval()(images.double())[0]
                np.save(output_directory / f"{release}-{name}-{form}.npy", outputs.numpy())
                model.save(str(output_directory / f"{release}-{name}-{form}.pt"))


if __name__ == "__main__":
    models = defaultdict(list)
    for argument in sys.argv[3:]:
        release, name = argument.split(":")
        models[release].append(name)
    for release, names in models.items():  # forked, so that torch is imported once
        process = multiprocessing.get_context("fork").Process(
            target=write_checkpoints, args=(Path(sys.argv[1]), release, names, Path(sys.argv[2]))
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"Ultralytics {release} failed")
