"""Image backbones that transformers or timm builds from a downloaded model directory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_worker.media.decoding.sampled_frames import sample_frames
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.hub import load_model_with_missing_keys
from memorability_worker.runtimes.probe_inputs import create_probe_frames

ImageProcessor = Callable[[Image.Image], Tensor]
# `BackbonePreprocessor` and the model's image processor should differ only by rounding.
_MIN_PIXEL_CORRELATION = 0.98


@contextmanager
def _translate_load_errors(model_name: str) -> Iterator[None]:
    """Convert exceptions in the block to a `MemorabilityError` that names `model_name`.

    transformers and timm raise arbitrary exception types for unsupported models. `ModuleNotFoundError`
    propagates unchanged.
    """
    try:
        yield
    except (MemorabilityError, ModuleNotFoundError):
        raise
    except Exception as error:
        reason = re.split(r"\n|\. ", str(error))[0]
        if "trust_remote_code" in str(error):
            reason = "it requires remote code, which is never run"
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            f"{model_name} cannot be used as an image backbone: {reason}.",
        ) from error


def _read_config(model_directory: Path) -> dict[str, Any]:
    """Return the parsed config.json of `model_directory`. Raise `ValueError` if it could download code."""

    def reject_remote_kernels(fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields`, or raise `ValueError` if one could make transformers download and run a kernel."""
        for key, value in fields.items():
            if (key == "quantization_config" and value) or ("implementation" in key and "/" in str(value)):
                raise ValueError(f"its {key} could download code, which is never run")
        return fields

    return json.loads((model_directory / "config.json").read_text("utf-8"), object_hook=reject_remote_kernels)


def _is_timm_model(model_directory: Path) -> bool:
    return "architecture" in _read_config(model_directory)


def _load_timm_processor(model_directory: Path) -> tuple[ImageProcessor, View]:
    """Return the image transform of the timm model in `model_directory`, and the equivalent `View`."""
    from timm.data import create_transform, resolve_data_config

    config = _read_config(model_directory)
    data_config = resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
    input_size = data_config["input_size"][-1]
    resize_size = int(input_size / data_config["crop_pct"])
    resample_filter: Any = "BILINEAR" if data_config["interpolation"] == "bilinear" else "BICUBIC"
    view = (
        View("squash", resize_size, 0, resample_filter)
        if data_config["crop_mode"] == "squash"
        else View("crop", resize_size, input_size, resample_filter)
    )
    return create_transform(**data_config), view


def _load_transformers_processor(model_directory: Path) -> tuple[ImageProcessor, View]:
    """Return the processor of the transformers model in `model_directory`, and the equivalent `View`."""
    from transformers import AutoImageProcessor

    if not any(model_directory.glob("*processor_config.json")):
        raise ValueError("it has no image processor")
    processor = AutoImageProcessor.from_pretrained(model_directory, trust_remote_code=False)

    def process_image(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    resample_filter: Any = "BILINEAR" if processor.resample == Image.Resampling.BILINEAR else "BICUBIC"
    input_size = process_image(Image.new("RGB", (640, 480))).shape[-1]
    shortest_edge = processor.size.get("shortest_edge")
    if not shortest_edge:
        return process_image, View("squash", processor.size["height"], 0, resample_filter)
    # Set by ConvNeXt, which resizes without cropping at 384 pixels and above.
    crop_fraction = getattr(processor, "crop_pct", None)
    if crop_fraction and shortest_edge >= 384:
        return process_image, View("squash", input_size, 0, resample_filter)
    return process_image, View("crop", int(shortest_edge / (crop_fraction or 1)), input_size, resample_filter)


class BackbonePreprocessor(nn.Module):
    """A model's image processor, expressed as a decoder `view`, a center crop and an affine color transform.

    The constructor raises `ValueError` if these do not reproduce the processor's output.
    """

    black: Tensor
    mixing: Tensor

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        is_timm_model = _is_timm_model(model_directory)
        load_processor = _load_timm_processor if is_timm_model else _load_transformers_processor
        process_image, self.view = load_processor(model_directory)
        # Black and the three primaries determine the affine transform, for any scale, mean and channel order.
        solid_color_outputs = [
            process_image(Image.new("RGB", (64, 64), color)) for color in ("#000", "#f00", "#0f0", "#00f")
        ]
        self.crop_size = solid_color_outputs[0].shape[-1]
        black, *primaries = (output.mean((1, 2)) for output in solid_color_outputs)
        self.register_buffer("black", black)
        self.register_buffer("mixing", (torch.stack(primaries) - black) / 255)
        image = Image.fromarray(create_probe_frames(480, 1)[0]).resize((640, 480))
        self.probe_batch = torch.tensor(sample_frames(image, [Sampling(Spread(1, 1), self.view)]).frames[0])
        actual, expected = self(self.probe_batch)[0], process_image(image)
        if (
            actual.shape != expected.shape
            or np.corrcoef(actual.ravel(), expected.ravel())[0, 1] < _MIN_PIXEL_CORRELATION
        ):
            raise ValueError(
                "its image processor applies more than a square resize, a crop and normalization"
            )

    def forward(self, frames: Tensor) -> Tensor:
        crop_offset = (frames.shape[1] - self.crop_size) // 2
        crop_slice = slice(crop_offset, crop_offset + self.crop_size)
        center_crop = frames[:, crop_slice, crop_slice]
        return (center_crop.float() @ self.mixing + self.black).permute(0, 3, 1, 2)


def _load_timm_model(model_directory: Path) -> nn.Module:
    """Return the timm model in `model_directory`, without its classifier."""
    import timm

    config = _read_config(model_directory)
    if not timm.is_model(config["architecture"]):
        raise ValueError(f"the installed timm has no architecture {config['architecture']}")
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True)
    model.reset_classifier(0)
    return model


class _PooledTransformersModel(nn.Module):
    """A transformers image model that returns one vector per image.

    The vector is the pooler's output, the first token if the checkpoint has no pooler weights, or the mean of
    the last layer if the model has no pooler.
    """

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        # A classifier checkpoint often has no pooler weights, and a randomly initialized pooler must not be
        # used.
        self.model, missing_keys = load_model_with_missing_keys(
            "AutoModel", model_directory, optional_prefixes=("pooler.",)
        )
        self.is_pooler_missing = bool(missing_keys)

    def forward(self, pixels: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        if self.is_pooler_missing:
            return output.last_hidden_state[:, 0]
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        hidden_state = output.last_hidden_state
        return hidden_state.mean(1) if hidden_state.dim() == 3 else hidden_state.mean((2, 3))


class PooledBackbone(nn.Module):
    """The image model in `model_directory` with its preprocessing, mapping each frame to one vector.

    The constructor raises `MemorabilityError` if the model is unsupported or not deterministic.
    """

    def __init__(self, model_name: str, model_directory: Path) -> None:
        super().__init__()
        with _translate_load_errors(model_name), torch.no_grad():
            self.preprocess = BackbonePreprocessor(model_directory)
            load_model = _load_timm_model if _is_timm_model(model_directory) else _PooledTransformersModel
            self.model = load_model(model_directory).eval()
            (first_output,), (second_output,) = (self(self.preprocess.probe_batch) for _ in range(2))
            if first_output.dim() != 2 or not torch.allclose(first_output, second_output, atol=1e-4):
                raise ValueError("it does not return one deterministic feature vector per image")

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        return (self.model(self.preprocess(frames)),)
