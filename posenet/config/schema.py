"""The options of every command, and the validation of values against their types.

A field `name: Annotated[type, "help"] = default` declares an option. The command's base config, its --help and the
keywords of the Python interface are generated from it. Config groups (models, recipes, data, components) are in conf/.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from posenet.errors import UserError

MAX_INTEGER = 2**63 - 1  # NumPy and torch overflow above it
MAX_FLOAT = sys.float_info.max  # as an upper bound, it excludes inf and nan
DEFAULT_CONF, EVALUATION_CONF, DEFAULT_FPS = 0.25, 0.001, 25.0
# The options of these nested settings are given at the top level.
NESTED_SETTINGS_PREFIX = re.compile(r"^(network|criterion|stream)\.")
PATH = object()  # marks an option whose value is never interpolated, and in which ~ is expanded

Count = Annotated[int, Meta(ge=1, le=MAX_INTEGER)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=MAX_FLOAT)]
NonNegative = Annotated[float, Meta(ge=0, le=MAX_FLOAT)]
PositiveOrInfinite = Annotated[float, Meta(gt=0)]  # an upper bound that inf disables
ImageSize = Annotated[int, Meta(ge=32, le=8192, multiple_of=32)]
# A list, since msgspec 0.23 crashes on a union of a constrained int and a fixed-length tuple.
ImageShape = Annotated[list[ImageSize], Meta(min_length=2, max_length=2)]
FrameCount = Annotated[int, Meta(ge=1, le=10**12)]
WorkerCount = Annotated[int, Meta(ge=0, le=256)]
OptionalPath = Annotated[str | None, PATH]
Sources = Annotated[str | list[str | int] | dict[str, str | int] | None, PATH]
LabelFormat = Literal["coco", "yolo"]
ComponentSpec = dict[str, Any]  # a registered name and its options, such as {"name": "efpn", "rounds": 3}

ConfOption = Annotated[Fraction, "minimum score of a detection"]
DeviceOption = Annotated[str, "auto, cpu, cuda, cuda:1 or mps"]
OutOption = Annotated[OptionalPath, "output directory; by default a new one under runs/"]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Built-in values that are validated against their annotations when converted from a config or a stored file."""


class CommonOptions(Settings, frozen=True):
    plugins: Annotated[list[str], "Python files or modules that register custom components"] = []


class PredictorSettings(Settings, frozen=True):
    nms: ComponentSpec
    conf: ConfOption = DEFAULT_CONF
    imgsz: Annotated[ImageSize | None, "input size in pixels; by default the model's"] = None
    device: DeviceOption = "auto"
    backend: Annotated[str, "runtime of an .onnx file: auto, onnxruntime, openvino or tensorrt"] = "auto"
    refine: Annotated[bool, "run a second pass on enlarged crops of small instances"] = False
    flip: Annotated[bool, "merge with the prediction for the horizontally flipped image"] = False
    precision: Annotated[str, "of a checkpoint's layers: auto (fp16 on CUDA, else fp32), fp32, fp16 or bf16"] = "auto"
    graphs: Annotated[bool, "replay the network as a CUDA graph for each input shape that recurs"] = False


class TrackerSettings(Settings, frozen=True):
    lost_seconds: Annotated[float, Meta(ge=0, le=3600), "time for which an undetected track keeps its id"] = 1.0
    min_score: Annotated[Fraction, "score that starts a track; lower-scoring detections only continue one"] = 0.25
    min_frames: Annotated[int, Meta(ge=2, le=10_000), "consecutive detections before a track gets an id"] = 2
    min_iou: Annotated[Fraction, "IoU that a detection needs with a track's predicted box"] = 0.1


class StreamSettings(Settings, frozen=True):
    track: Annotated[bool, "assign track ids"] = False
    tracker: Annotated[TrackerSettings, "with track=true"] = TrackerSettings()
    smooth: Annotated[bool, "smooth each track's keypoints over time"] = False
    skip_still: Annotated[bool, "reuse the last poses while the frame does not change"] = False
    refresh: Annotated[PositiveOrInfinite, "seconds after which an unchanged frame is predicted again"] = 1.0
    every: Annotated[int, Meta(ge=1, le=10**7), "predict every Nth frame, or every Nth image of a directory"] = 1
    max_frames: Annotated[FrameCount | None, "frame limit of each video or stream"] = None
    reconnect: Annotated[float, Meta(ge=0), "timeout in seconds for reconnecting to a camera"] = 30.0
    ca_file: Annotated[OptionalPath, "PEM certificates to trust for https and rtsps; by default the system's"] = None
    tls_hostname: Annotated[str | None, "host name to expect in a certificate; by default the URL's"] = None
    tls_verify: Annotated[bool, "false accepts any certificate"] = True
    rtsp_transport: Annotated[Literal["auto", "tcp", "udp"], "tcp, udp or auto (UDP if TCP is rejected)"] = "auto"
    fps: Annotated[float, Meta(ge=1e-6, le=1e6)] = DEFAULT_FPS  # of an iterable of frames, so no command has it

    def __post_init__(self) -> None:
        if self.smooth and not self.track:
            raise UserError("smooth=true requires track=true")
        if self.tracker != TrackerSettings() and not self.track:
            raise UserError("The tracker.* options require track=true")
        if not self.tls_verify and (self.ca_file or self.tls_hostname):
            raise UserError("tls_verify=false disables the check that ca_file= and tls_hostname= configure")
        if self.ca_file:
            import ssl

            try:
                ssl.create_default_context(cafile=self.ca_file)
            except OSError as error:
                cause = "it contains no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
                raise UserError(f"Cannot load ca_file={self.ca_file}: {cause}") from None


class PredictOptions(PredictorSettings, frozen=True, kw_only=True):
    ckpt: Annotated[OptionalPath, "a posenet or Ultralytics .pt file, or an .onnx export"] = None
    source: Annotated[Sources, "a file, directory, glob, URL or webcam index; several as [a,b] or a .txt file"] = None
    stream: StreamSettings
    render: Annotated[bool, "write annotated images and videos"] = True
    csv: Annotated[bool, "also write poses.csv, with a row per instance"] = False
    segment: Annotated[float, Meta(ge=0.1), "seconds of a camera's video per file"] = 600.0
    labels: Annotated[LabelFormat | None, "coco or yolo: also write frames and pseudo-labels as a dataset"] = None
    ground_truth: Annotated[OptionalPath, "a MOT file to evaluate the tracks against"] = None
    ground_truth_class: Annotated[int | None, "the class to evaluate, if that file has several"] = None
    out: OutOption = None


class EvaluateOptions(PredictorSettings, frozen=True, kw_only=True):
    conf: ConfOption = EVALUATION_CONF
    ckpt: Annotated[OptionalPath, "a .pt or .onnx file; in a run directory, data= defaults to the run's"] = None
    results: Annotated[OptionalPath, "a COCO results file, instead of ckpt="] = None
    annotations: Annotated[OptionalPath, "the ground truth of results="] = None
    verify: Annotated[bool, "compare the metrics with those of pycocotools"] = False
    out: OutOption = None
    overwrite: Annotated[bool, "replace an evaluation in out="] = False


class ReportOptions(PredictorSettings, frozen=True, kw_only=True):
    conf: ConfOption = EVALUATION_CONF
    runs: Annotated[OptionalPath, "a directory of runs, each evaluated with its stored options; data= applies"] = None
    ckpt: Annotated[list[str], PATH, "comma-separated .pt and .onnx files, instead of runs="] = []
    baseline: Annotated[str | None, "name of the variant to compare with; by default the first"] = None
    out: Annotated[OptionalPath, "output directory; by default runs=, or a new one under runs/report"] = None
    overwrite: Annotated[bool, "replace a report in out= that had other options"] = False


class ExportOptions(Settings, frozen=True):
    nms: ComponentSpec
    ckpt: Annotated[OptionalPath, "the checkpoint; with nms=none, its one-to-one head is exported"] = None
    out: Annotated[OptionalPath, "output file; by default ckpt= with the suffix .onnx"] = None
    precision: Annotated[str, "fp16, fp32, or int8, which calibrates on data= (by default the run's)"] = "fp16"
    imgsz: Annotated[ImageSize | ImageShape | None, "by default the checkpoint's; if static, or [height,width]"] = None
    static: Annotated[bool, "fix the batch size and the input size"] = False
    batch: Annotated[Count | None, "batch size with static=true; by default 1"] = None
    sparse: Annotated[bool, "add an input, min_score, below which anchor points are skipped on a CPU"] = False
    postprocess: Annotated[bool, "export end to end: an image of any size in, final poses out"] = False
    conf: Annotated[Fraction | None, f"minimum score with postprocess=true; by default {DEFAULT_CONF}"] = None
    overwrite: Annotated[bool, "replace an export at out="] = False


class RunOptions(Settings, frozen=True):
    """The options of a run that come from no config group. A run's config.yaml stores them."""

    init: Annotated[OptionalPath, "a posenet or Ultralytics checkpoint whose matching weights are loaded"] = None
    teacher: Annotated[OptionalPath, "a checkpoint with the same keypoints, to distil from"] = None
    freeze: Annotated[list[str], "modules by name, such as [backbone,head.keypoints]"] = []
    seed: Annotated[int, Meta(ge=0, lt=2**32), "seed of the initial weights, data order and augmentation"] = 0
    device: DeviceOption = "auto"
    amp: Annotated[bool, "use mixed precision if the device supports it"] = True
    compile: Annotated[bool, "use torch.compile, with CUDA graphs on a GPU; start-up takes minutes"] = False
    graphs: Annotated[bool | None, "replay steps as CUDA graphs; by default only with compile=true"] = None
    workers: Annotated[WorkerCount | None, "data loader processes; by default 0 on a CPU, else up to 16"] = None
    val_every: Annotated[Count, "validation interval in epochs"] = 1
    conf: ConfOption = EVALUATION_CONF


class TrainOptions(RunOptions, frozen=True):
    out: OutOption = None
    resume: Annotated[OptionalPath, "a run directory to continue"] = None
    row: Annotated[str | None, "with experiment=, the rows to run; by default all"] = None


class CheckOptions(Settings, frozen=True):
    out: OutOption = None


class DownloadOptions(Settings, frozen=True):
    root: Annotated[str, PATH, "directory to extract into"] = "datasets/coco"
    url: Annotated[str, "base URL of the archives"] = "http://images.cocodataset.org"


class Command(NamedTuple):
    summary: str
    schema: type[Settings]
    defaults: tuple[str | dict[str, str], ...] = ()  # entries of Hydra's defaults list: {group: choice}, or a file


DATA_GROUP, NMS_GROUP = {"data": "coco"}, {"nms": "auto"}
COMMANDS = {
    "check": Command("validate a dataset and draw its labels", CheckOptions, (DATA_GROUP,)),
    "train": Command("train a model, or resume a run", TrainOptions, ("train",)),
    "report": Command("compare the runs of a sweep, or checkpoints", ReportOptions, (NMS_GROUP,)),
    "evaluate": Command("evaluate a model or a results file", EvaluateOptions, (DATA_GROUP, NMS_GROUP)),
    "export": Command("export a checkpoint to ONNX", ExportOptions, (DATA_GROUP, NMS_GROUP)),
    "predict": Command("run a model on images, videos or cameras", PredictOptions, (NMS_GROUP,)),
    "download": Command("download and extract COCO 2017", DownloadOptions),
}


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str
    is_path: bool


def iterate_options(*schemas: type[Settings]) -> Iterator[Option]:
    """Yield the fields that have a help string, including those of nested settings that are given at the top level."""
    for field in (field for schema in schemas for field in msgspec.structs.fields(schema)):
        metadata = getattr(field.type, "__metadata__", ())
        if NESTED_SETTINGS_PREFIX.match(f"{field.name}."):
            yield from iterate_options(field.type)
        elif metadata and isinstance(metadata[-1], str):
            default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            yield Option(field.name, field.type.__origin__, default, metadata[-1], PATH in metadata)


def format_option_help(*schemas: type[Settings], prefix: str = "") -> str:
    """Return a line for each option, with its name, default and help."""
    lines = []
    for option in iterate_options(*schemas):
        if isinstance(option.default, Settings):
            lines.append(format_option_help(option.type, prefix=f"{option.name}."))
        else:
            default = msgspec.json.encode(option.default).decode().strip('"')
            lines.append(f"  {f'{prefix}{option.name}={default}':<26} {option.help}")
    return "\n".join(lines)


def convert_settings[T](values: Any, schema: type[T]) -> T:
    """Return `values` as an instance of `schema`, or raise a UserError that names the invalid option."""
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        reason, _, location = _describe_validation_error(error).partition(" - at `$.")
        option = NESTED_SETTINGS_PREFIX.sub("", location.rstrip("`"))
        raise UserError(f"{f'The option {option}' if option else 'An option'} is not valid. {reason}.") from error


def build_component[T](group: str, registry: Mapping[str, Callable[..., T]], spec: ComponentSpec, *context: Any) -> T:
    """Call the factory that `spec` names with `context`, and with the spec's options as validated keyword arguments."""
    if not isinstance(spec.get("name"), str) or spec["name"] not in registry:
        raise UserError(
            f"{group}={spec.get('name')} is not known. Choose one of: {', '.join(registry)}. "
            "For a custom component, add plugins=FILE.py or import its module."
        )
    factory = registry[spec["name"]]
    parameters = inspect.signature(factory, eval_str=True).parameters.values()
    types = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    options = {}
    for key in spec.keys() - {"name"}:
        if key not in types:
            raise UserError(f"{group}.{key} is not an option of {spec['name']}. It has: {', '.join(types) or 'none'}.")
        try:
            options[key] = msgspec.convert(spec[key], types[key])
        except msgspec.ValidationError as error:
            raise UserError(f"{group}.{key}={spec[key]} is not valid. {_describe_validation_error(error)}.") from error
    return factory(*context, **options)


def _describe_validation_error(error: msgspec.ValidationError) -> str:
    return str(error).replace(f"`float` <= {MAX_FLOAT}", "a finite number")
