"""The export command: validates the options, and writes and verifies one ONNX file."""

import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

from posenet.checkpoints.storage import Checkpoint, load_checkpoint
from posenet.config.schema import DEFAULT_CONF, ExportOptions, build_component
from posenet.data.settings import DataSettings
from posenet.data.splits import load_split
from posenet.errors import UserError, require_choice
from posenet.exporting.end_to_end import build_end_to_end_model, require_exportable
from posenet.exporting.int8 import export_int8
from posenet.exporting.tracing import PRECISIONS, export_onnx
from posenet.inference.backends.onnx_backend import read_metadata, read_model
from posenet.inference.nms import SUPPRESSORS, AutoNms, NoNms, Suppressor, resolve_auto_nms
from posenet.system.files import publish_file, quote_shell_path, reserve_directory

MAX_STATIC_PIXELS = 2**27  # batch x height x width: 327 images of 640 px, or 2 of 8192 px


class ExportSettings(ExportOptions, frozen=True, kw_only=True):
    data: DataSettings


def run_export(settings: ExportSettings) -> Path:
    """Export `settings.ckpt` and return the file's path. The file is published only after its verification."""
    nms = build_component("nms", SUPPRESSORS, settings.nms)
    _validate_settings(settings, nms)
    if not settings.ckpt:
        raise UserError("ckpt= is required. Set it to the checkpoint to export, such as ckpt=RUN/best.pt.")
    checkpoint = load_checkpoint(Path(settings.ckpt))
    # Only the head that predicts is exported.
    checkpoint.network.head = checkpoint.network.get_prediction_head(nms_free=isinstance(nms, NoNms))
    path = Path(settings.out or Path(settings.ckpt).with_suffix(".onnx"))
    if path.suffix.lower() != ".onnx":
        raise UserError(f"out={path} must name a file ending in .onnx.")
    _require_replaceable(path, settings.overwrite)

    size = settings.imgsz or checkpoint.info.imgsz
    height, width = size if isinstance(size, list) else (size, size)
    checkpoint = replace(checkpoint, info=checkpoint.info.with_imgsz(max(height, width)))
    shape = (settings.batch or 1, height, width) if settings.static else None
    if shape and math.prod(shape) > MAX_STATIC_PIXELS:
        raise UserError(
            f"batch={shape[0]} at {height}x{width} exceeds the limit of {MAX_STATIC_PIXELS:,} input pixels for "
            f"static=true. Use batch={MAX_STATIC_PIXELS // (height * width)} or less."
        )
    print(f"Exporting {settings.ckpt} in {settings.precision}...", flush=True)
    with (
        reserve_directory(path.parent, "export"),
        tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, "model.onnx")
        _write_network(settings, checkpoint, temporary_path, shape)
        if settings.postprocess:
            conf = DEFAULT_CONF if settings.conf is None else settings.conf
            nms = resolve_auto_nms(nms, checkpoint.network.head.needs_nms)
            onnx.save(build_end_to_end_model(onnx.load(temporary_path), checkpoint.info, nms, conf), temporary_path)
        _require_replaceable(path, settings.overwrite)  # again, since another process may have created it
        publish_file(temporary_path, path, settings.overwrite)
    print(f"Wrote {path.stat().st_size / 1e6:.1f} MB. Evaluate it with: ckpt={quote_shell_path(path)}")
    return path


def _require_replaceable(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if not overwrite:
        raise UserError(f"{path} exists. Choose another out=, or add overwrite=true.")
    try:
        read_metadata(path, read_model(path))
    except UserError as error:
        raise UserError(
            f"{path} is not a readable posenet export, so overwrite=true does not replace it. Move it, or change out=."
        ) from error


def _validate_settings(settings: ExportSettings, nms: Suppressor) -> None:
    require_choice("precision", settings.precision, [*PRECISIONS, "int8"])
    if not settings.static and (settings.batch or isinstance(settings.imgsz, list)):
        raise UserError("batch= and imgsz=[height,width] fix the input's shape, so they need static=true.")
    if settings.postprocess:
        require_exportable(nms)
        if settings.batch not in (None, 1):
            raise UserError(f"A file with postprocess=true takes one image at a time. Omit batch={settings.batch}.")
    elif settings.conf is not None or not isinstance(nms, AutoNms | NoNms):
        raise UserError("conf= and nms= apply only to an end-to-end export. Add postprocess=true.")


def _write_network(
    settings: ExportSettings, checkpoint: Checkpoint, path: Path, shape: tuple[int, int, int] | None
) -> None:
    masks_padding = settings.static and not isinstance(settings.imgsz, list)  # one size means any image shape
    if settings.precision == "int8":
        train, val = load_split(settings.data, "train"), load_split(settings.data, "val")
        before, after = export_int8(checkpoint, path, shape, settings.sparse, masks_padding, train.table, val.table)
        print(val.describe())
        print(f"Pose AP {100 * before:.2f} in PyTorch, {100 * after:.2f} in INT8: {100 * (after - before):+.2f}.")
    else:
        differences = export_onnx(checkpoint, path, settings.precision, shape, settings.sparse, masks_padding)
        print(f"Differences from PyTorch: {differences}.")
