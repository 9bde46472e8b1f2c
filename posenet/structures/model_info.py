"""The model metadata that checkpoints and ONNX files store."""

from msgspec.structs import replace

from posenet.config.schema import ImageSize, Positive, Settings
from posenet.structures.skeleton import Skeleton

PERSON_SIZE_FRACTION = 0.35  # of imgsz: the box size at which a model trained on COCO is most accurate


class Provenance(Settings, frozen=True):
    """The source code that trained a model."""

    version: str
    commit: str | None  # if posenet ran from a git checkout; it ends with a hash of any uncommitted changes
    plugin_hashes: dict[str, str]  # by component, such as "block", "term.limbs" or "plugins.MODULE"


class ImageRecord(Settings, frozen=True):
    """Identifies images without storing them. Both fields are packed rows, as data/leaks.py defines them."""

    with_sketches: bytes = b""
    without_sketches: bytes = b""

    def __repr__(self) -> str:
        return f"ImageRecord({len(self.with_sketches) + len(self.without_sketches)} bytes)"


class ModelInfo(Settings, frozen=True, omit_defaults=True):
    """The last three fields are None for Ultralytics' files and for those of releases before 0.6."""

    skeleton: Skeleton
    classes: tuple[str, ...]
    imgsz: ImageSize
    trained_imgsz: ImageSize | None = None  # where it differs from imgsz, as after an export at another size
    instance_size_range: tuple[Positive, Positive] | None = None  # of training boxes' long sides, in input pixels
    trained_images: ImageRecord | None = None  # including those of the init= weights
    provenance: Provenance | None = None

    @property
    def known_size_range(self) -> tuple[float, float] | None:
        """`instance_size_range` or, if unrecorded, `preferred_size` for a preset skeleton, which implies COCO sizes."""
        if self.instance_size_range or not self.skeleton.preset:
            return self.instance_size_range
        return self.preferred_size, self.preferred_size

    @property
    def preferred_size(self) -> float:
        return PERSON_SIZE_FRACTION * (self.trained_imgsz or self.imgsz)

    def with_imgsz(self, imgsz: int) -> ModelInfo:
        if imgsz == self.imgsz:
            return self
        return replace(self, imgsz=imgsz, trained_imgsz=self.trained_imgsz or self.imgsz)
