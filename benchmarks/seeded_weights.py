"""Checkpoints of seeded random weights in each publisher's key layout, for timing and tests only."""

import re
from pathlib import Path

import torch
import torchvision

from memorability_worker.networks.inception3d import Inception3d
from memorability_worker.networks.resnet3d import ResNet3d

_C3D_CONV_CHANNELS = {"1a": (64, 3), "2a": (128, 64), "3a": (256, 128), "3b": (256, 256), "4a": (512, 256)}
_C3D_CONV_CHANNELS |= {"4b": (512, 512), "5a": (512, 512), "5b": (512, 512)}


def _generate_state_dict(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Return seeded random tensors of `shapes`, scaled so that activations neither vanish nor overflow."""
    generator, state_dict = torch.Generator().manual_seed(0), {}
    for key, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            state_dict[key] = noise * (2 / noise[0].numel()) ** 0.5
        elif key.endswith(("weight", "running_var")):
            scale = 0.2 if re.search(r"(bn3|norm_c)\.weight", key) else 1
            state_dict[key] = (1 + 0.1 * noise.abs()) * scale
        elif shape:
            state_dict[key] = 0.05 * noise
    return state_dict


def _get_tensor_shapes(network: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}


def convert_to_mmaction(resnet_state_dict: dict[str, torch.Tensor]) -> dict[str, object]:
    """Return torchvision's `resnet_state_dict` as an MMAction2 checkpoint.

    In MMAction2's key layout, each ConvModule contains a `conv` and a `bn`.
    """
    state_dict = {"cls_head.fc_cls.weight": torch.zeros(400, 2048), "cls_head.fc_cls.bias": torch.zeros(400)}
    key_replacements = {"downsample.0": "downsample.conv", "downsample.1": "downsample.bn"}
    key_replacements |= {
        f"{kind}{layer_index}": f"conv{layer_index}.{kind}"
        for kind in ("conv", "bn")
        for layer_index in (1, 2, 3)
    }
    for key, tensor in resnet_state_dict.items():
        if not key.startswith("fc."):
            converted_key = re.sub(
                r"downsample\.\d|(conv|bn)\d", lambda match: key_replacements[match[0]], key
            )
            state_dict["backbone." + converted_key] = tensor
    return {"meta": {"epoch": 100}, "state_dict": state_dict}


def _generate_checkpoint(name: str) -> object:
    if name == "i3d":
        logits_shapes = {"logits.conv3d.weight": (400, 1024, 1, 1, 1), "logits.conv3d.bias": (400,)}
        return _generate_state_dict(_get_tensor_shapes(Inception3d().layers) | logits_shapes)
    if name == "i3d_r50":
        classifier_shapes = {"blocks.6.proj.weight": (400, 2048), "blocks.6.proj.bias": (400,)}
        return {"model_state": _generate_state_dict(_get_tensor_shapes(ResNet3d()) | classifier_shapes)}
    if name == "c3d":
        weight_shapes = {
            f"backbone.conv{layer}.conv": (*channels, 3, 3, 3)
            for layer, channels in _C3D_CONV_CHANNELS.items()
        }
        weight_shapes |= {
            "backbone.fc6": (4096, 8192),
            "backbone.fc7": (4096, 4096),
            "cls_head.fc_cls": (101, 4096),
        }
        state_dict = _generate_state_dict(
            {
                f"{key}.{parameter_name}": tensor_shape
                for key, shape in weight_shapes.items()
                for parameter_name, tensor_shape in (("weight", shape), ("bias", shape[:1]))
            }
        )
        state_dict["backbone.conv1a.conv.weight"] /= 200  # C3D's input pixels are not scaled to unit range.
        return {"state_dict": state_dict}
    resnet_state_dict = _generate_state_dict(
        _get_tensor_shapes(getattr(torchvision.models, "resnet50" if name == "tsn" else name)())
    )
    return convert_to_mmaction(resnet_state_dict) if name == "tsn" else resnet_state_dict


def create_seeded_checkpoint(name: str, output_directory: Path) -> str:
    """Write a checkpoint for the extractor `name` to `output_directory`, unless it already exists.

    Return it as a value of the `checkpoint` setting, "NAME=PATH".
    """
    path = output_directory / (name if name == "siglip2" else f"{name}.pth")
    output_directory.mkdir(parents=True, exist_ok=True)
    if not path.exists() and name == "siglip2":
        from transformers import SiglipConfig, SiglipModel

        torch.manual_seed(0)
        SiglipModel(SiglipConfig()).save_pretrained(path)
    elif not path.exists():
        torch.save(_generate_checkpoint(name), path)
    return f"{name}={path}"
