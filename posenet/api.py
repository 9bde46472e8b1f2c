"""The Python interface, and the function behind each command.

Hydra, torch and the commands' modules are imported on demand: `load` on an .onnx file and --help need few of them.
"""

import inspect
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import msgspec

from posenet.config import schema
from posenet.config.plugins import import_plugins
from posenet.config.schema import PredictorSettings, Settings, StreamSettings, convert_settings, iterate_options
from posenet.errors import UserError
from posenet.inference.predictor import Predictor, load_predictor
from posenet.media.images import ImageLike, to_rgb_array
from posenet.structures.poses import Poses
from posenet.system.files import open_output_directory, quote_shell_path
from posenet.video.pipeline import stream_results
from posenet.video.results import FrameResult

if TYPE_CHECKING:
    from posenet.config.compose import Overrides
    from posenet.training.run import TrainingRun


def _document_options[F: Callable[..., Any]](settings_type: type[Settings]) -> Callable[[F], F]:
    """Return a decorator that shows the options of `settings_type` in place of `**options` in help()."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        keywords = [
            inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for option in iterate_options(settings_type)
        ]
        function.__signature__ = signature.replace(parameters=[*signature.parameters.values()][:-1] + keywords)
        function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:\n{schema.format_option_help(settings_type)}"
        return function

    return decorate


def _convert_keywords[T: Settings](keywords: Mapping[str, Any], settings_type: type[T]) -> T:
    """Validate keywords without Hydra. None selects an option's default."""

    def encode_value(value: Any) -> Any:
        if hasattr(value, "tolist"):  # a NumPy or torch scalar
            return value.tolist()
        if isinstance(value, os.PathLike | Mapping):
            return dict(value) if isinstance(value, Mapping) else os.fspath(value)
        raise UserError(f"An option must be a number, string, path or dictionary, not {type(value).__name__}.")

    values = msgspec.to_builtins({k: v for k, v in keywords.items() if v is not None}, enc_hook=encode_value)
    for option in iterate_options(settings_type):
        if option.is_path and isinstance(values.get(option.name), str):
            values[option.name] = os.path.expanduser(values[option.name])  # noqa: PTH111 - the option is a string
    return convert_settings(values, settings_type)


class PoseModel:
    """A loaded model. `info` has its skeleton, class names and input size."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.info = predictor.backend.info

    @overload
    def __call__(self, images: ImageLike) -> Poses: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Poses]: ...
    def __call__(self, images: ImageLike | list[Any] | tuple[Any, ...]) -> Poses | list[Poses]:
        """Return the poses in an image file, an (H, W, 3) uint8 RGB array or a PIL image, or in each of a list."""
        if isinstance(images, list | tuple):
            with self._predictor.open_parallel_map(len(images)) as parallel_map:
                return list(parallel_map(lambda image: self._predictor.predict_image(to_rgb_array(image)), images))
        return self._predictor.predict_image(to_rgb_array(images))

    @_document_options(StreamSettings)
    def stream(
        self, source: str | Path | int | Iterable[Any], *, fps: float = schema.DEFAULT_FPS, **options: Any
    ) -> Generator[FrameResult]:
        """Yield a result for each image or frame of `source`.

        `source` is a file, directory, glob, URL or webcam index, or an iterable of frames at `fps` frames per second.
        The sources in a list, or in a dictionary that names them, run concurrently. If one of them fails, the error
        is logged, and raised as UserError after the others have ended.
        """
        yield from stream_results(self._predictor, source, _convert_keywords(options | {"fps": fps}, StreamSettings))


@_document_options(PredictorSettings)
def load(
    path: str | Path,
    *,
    nms: str | Mapping[str, Any] = schema.NMS_GROUP["nms"],
    iou: float | None = None,
    oks: float | None = None,
    max_detections: int | None = None,
    **options: Any,
) -> PoseModel:
    """Open a posenet checkpoint, an Ultralytics pose checkpoint or an ONNX export.

    `nms` is a name, or a dictionary of `name` and options. `iou`, `oks` and `max_detections` are short for its keys.
    """
    spec = {"name": schema.NMS_GROUP["nms"], **nms} if isinstance(nms, Mapping) else {"name": nms}
    shorthands = {"iou": None if spec["name"] == "none" else iou, "oks": oks, "max_detections": max_detections}
    spec |= {name: value for name, value in shorthands.items() if value is not None}
    settings = _convert_keywords(options | {"nms": spec}, PredictorSettings)
    return PoseModel(load_predictor(settings, Path(path).expanduser()))


def train(**options: Any) -> TrainingRun:
    """Train or resume a run, with the options of train.py. Nested options are dictionaries.

    `train(data="data.yaml", init="yolo11n-pose.pt", epochs=30, augment={"rotate": 30}, neck={"name": "efpn"})`
    """
    from posenet.config.experiments import expand_experiments

    overrides = _build_overrides(**options)
    strings = expand_experiments(overrides.strings, False, overrides.config_directories)
    return run_train(overrides.with_strings(*strings))


def evaluate(ckpt: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Evaluate a model, with the options of evaluate.py, and return the content of metrics.json."""
    return run_evaluate(_build_overrides(ckpt=ckpt, **options))


def export(ckpt: str | Path, **options: Any) -> Path:
    """Export a checkpoint to ONNX, with the options of export.py, and return the file's path."""
    return run_export(_build_overrides(ckpt=ckpt, **options))


def _build_overrides(config_dir: str | Path | None = None, **keywords: Any) -> Overrides:
    from posenet.config.compose import Overrides

    overrides = Overrides.from_keywords(keywords, config_dir)
    import_plugins(overrides.get("plugins") or [])
    return overrides


def run_train(overrides: Overrides) -> TrainingRun:
    from posenet.training.run import train_model

    return train_model(overrides)


def run_evaluate(overrides: Overrides) -> dict[str, Any]:
    from posenet.config.compose import compose_config
    from posenet.evaluation.outputs import replace_evaluation
    from posenet.experiments.evaluate import EvaluateSettings, run_evaluation
    from posenet.training.data_options import convert_with_model_data

    values = compose_config("evaluate", overrides.exclude_group("data"))
    settings = convert_with_model_data(values, overrides, EvaluateSettings)
    out, name = Path(settings.out) if settings.out else None, Path(settings.ckpt or settings.results or "").stem
    with (
        open_output_directory(out, "evaluate", name, "add overwrite=true", settings.overwrite) as output_directory,
        replace_evaluation(output_directory),
    ):
        return run_evaluation(settings, output_directory)


def run_export(overrides: Overrides) -> Path:
    from posenet.config.compose import compose_config
    from posenet.exporting import export
    from posenet.training.data_options import convert_with_model_data

    values = compose_config("export", overrides.exclude_group("data"))
    if values["precision"] != "int8":  # only calibration reads data
        return export.run_export(convert_settings(values, export.ExportSettings))
    return export.run_export(convert_with_model_data(values, overrides, export.ExportSettings, for_evaluation=False))


def run_predict(overrides: Overrides) -> None:
    from posenet.config.compose import compose_config
    from posenet.video.predict import run_prediction

    values = compose_config("predict", overrides)
    values["stream"] = {name: values.pop(name) for name in StreamSettings.__struct_fields__ if name in values}
    options = convert_settings(values, schema.PredictOptions)
    if not options.ckpt or not options.source:
        raise UserError("predict requires ckpt=MODEL and source=FILE_DIRECTORY_OR_URL.")
    out, hint = Path(options.out) if options.out else None, "omit it for a new directory under runs/predict"
    with open_output_directory(out, "predict", Path(options.ckpt).stem, hint) as output_directory:
        run_prediction(options, output_directory)


def run_check(overrides: Overrides) -> None:
    from posenet.config.compose import compose_config
    from posenet.data.label_report import check_data
    from posenet.data.settings import DataSettings
    from posenet.training.data_options import expand_data_options

    settings_type = msgspec.defstruct("Check", [("data", DataSettings)], bases=(schema.CheckOptions,), kw_only=True)
    settings: Any = convert_settings(compose_config("check", expand_data_options(overrides)), settings_type)
    out, hint = Path(settings.out) if settings.out else None, "omit it for a new directory under runs/check"
    with open_output_directory(out, "check", settings.data.name, hint) as output_directory:
        check_data(settings.data, output_directory)


def run_download(overrides: Overrides) -> None:
    from posenet.config.compose import compose_config
    from posenet.data.download import download_coco

    options = convert_settings(compose_config("download", overrides), schema.DownloadOptions)
    download_coco(Path(options.root), options.url)
    print(f"COCO is ready. Train on it with: data=coco data.root={quote_shell_path(Path(options.root))}")


def run_report(overrides: Overrides) -> None:
    from posenet.experiments.report import write_report

    write_report(overrides)


def run_sweep_job(sweep_directory: Path, overrides: Overrides, job_number: int, run_name: str) -> None:
    from posenet.experiments.sweep import run_job

    run_job(sweep_directory, overrides, job_number, run_name)


@contextmanager
def report_after_sweep(sweep_directory: Path, overrides: Overrides) -> Iterator[None]:
    """Write the report of a training sweep on exit, even if a job failed, but not after an interrupt."""
    from posenet.config.compose import quote_path
    from posenet.experiments.report import require_replaceable_report
    from posenet.experiments.runs import load_job_records

    def write_sweep_report() -> None:
        if load_job_records(sweep_directory):
            import_plugins(overrides.get("plugins") or [])
            device = ["device=cpu"] if "device=cpu" in overrides.strings else []
            run_report(overrides.with_strings(f"runs={quote_path(sweep_directory)}", *device))

    require_replaceable_report(sweep_directory)  # before any job trains
    try:
        yield
    except KeyboardInterrupt:
        print(f"Continue the sweep with the same command and out={quote_shell_path(sweep_directory)}", file=sys.stderr)
        raise
    except Exception:
        with suppress(UserError):  # the job's error is more specific
            write_sweep_report()
        raise
    write_sweep_report()
