"""SigLIP's vision and text towers as torch modules from transformers, for GPU inference."""

from pathlib import Path

from torch import Tensor, nn

from memorability_worker.networks.hub import load_pretrained_model
from memorability_worker.networks.normalization import FrameNormalizer


def _run_tower(tower: nn.Module, inputs: Tensor, layer_indices: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return the pooled output of `tower` for `inputs`, then the mean token of each of `layer_indices`."""
    output = tower(inputs, output_hidden_states=True)
    return output.pooler_output, *(output.hidden_states[layer_index].mean(1) for layer_index in layer_indices)


class SiglipVisionTower(nn.Module):
    """SigLIP's image encoder, which returns the embedding and the mean token of each of `layer_indices`."""

    def __init__(self, model_directory: Path, layer_indices: tuple[int, ...]) -> None:
        super().__init__()
        self.normalise = FrameNormalizer(127.5, 127.5)
        self.tower = load_pretrained_model("SiglipVisionModel", model_directory)
        self.layer_indices = layer_indices

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        return _run_tower(self.tower, self.normalise(frames), self.layer_indices)


class SiglipTextTower(nn.Module):
    """SigLIP's text encoder, which returns the embedding and the mean token of each of `layer_indices`."""

    def __init__(self, model_directory: Path, layer_indices: tuple[int, ...]) -> None:
        super().__init__()
        self.tower = load_pretrained_model("SiglipTextModel", model_directory)
        self.layer_indices = layer_indices

    def forward(self, token_ids: Tensor) -> tuple[Tensor, ...]:
        return _run_tower(self.tower, token_ids, self.layer_indices)
