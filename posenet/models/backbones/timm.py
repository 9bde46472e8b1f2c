"""A backbone that wraps any timm model with a feature pyramid."""

import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from posenet.errors import UserError
from posenet.models.family import Family, FeatureMaps

STRIDES, REQUIRED_STRIDES = (4, 8, 16, 32), {8, 16, 32}


class ImageNormalization(nn.Module):
    """Stores `mean` and `std` in the state dict, so that another timm release cannot change them."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(values).view(-1, 1, 1)) for values in (mean, std))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class TimmBackbone(nn.Module):
    def __init__(self, family: Family, *, model: str, pretrained: bool = False) -> None:
        """Build the model with random weights. Only `load_pretrained` downloads anything."""
        super().__init__()
        self.name, self.pretrained = model, pretrained
        extractor = _create_timm_model(model, pretrained=False)
        self.normalise = ImageNormalization(extractor.pretrained_cfg["mean"], extractor.pretrained_cfg["std"])
        self.model = extractor
        strides, widths = extractor.feature_info.reduction(), extractor.feature_info.channels()
        self.output_indices = {stride: index for index, stride in enumerate(strides) if stride in STRIDES}
        self.channels = {stride: widths[index] for stride, index in self.output_indices.items()}
        if not self.channels.keys() >= REQUIRED_STRIDES:
            raise UserError(
                f"backbone.model={model} returns feature maps at strides {strides}, but 8, 16 and 32 are required. "
                "Choose a model with a feature pyramid, such as resnet18."
            )
        self._require_variable_input_size()

    def forward(self, images: Tensor) -> FeatureMaps:
        maps = self.model(self.normalise(images))
        return {stride: maps[index] for stride, index in self.output_indices.items()}

    def load_pretrained(self) -> bool:
        if self.pretrained:
            self.model.load_state_dict(_create_timm_model(self.name, pretrained=True).state_dict())
        return self.pretrained

    @torch.no_grad()
    def _require_variable_input_size(self, height: int = 64, width: int = 96) -> None:
        message = (
            f"backbone.model={self.name} does not return (B, C, H / stride, W / stride) feature maps for every input "
            "size. Choose a convolutional model, such as resnet18."
        )
        try:
            maps = self.eval()(torch.zeros(1, 3, height, width))
        except (AssertionError, RuntimeError) as error:
            raise UserError(message) from error
        self.train()
        if any(x.shape[1:] != (self.channels[stride], height // stride, width // stride) for stride, x in maps.items()):
            raise UserError(message)


def _create_timm_model(name: str, pretrained: bool) -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # huggingface_hub reads it at import
    try:
        import timm
    except ImportError as error:
        raise UserError("backbone=timm needs timm: pip install 'posenet[timm]'.") from error
    # `name` may come from a checkpoint, and timm treats the prefixes hf-hub: and local-dir: as locations to load from.
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise UserError(f"backbone.model={name} is not one of timm's models. Choose a name from timm.list_models().")
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True)
    except Exception as error:  # an unknown tag, no feature extraction, or any download error
        action = "load the pretrained weights" if pretrained else "extract the feature maps"
        raise UserError(f"timm cannot {action} of backbone.model={name}: {str(error)[:300]}") from error
