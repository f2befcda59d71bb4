"""Input normalization inside the network, so that frames are transferred to the device as uint8."""

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class FrameNormalizer(nn.Module):
    """A layer that converts channels-last uint8 frames to channels-first floats, `(frames - mean) / std`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: float | tuple[float, ...] = IMAGENET_MEAN, std: float | tuple[float, ...] = IMAGENET_STD
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float(), persistent=False)
        self.register_buffer("std", torch.tensor(std).float(), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        channel_axis = frames.dim() - 1
        return ((frames.float() - self.mean) / self.std).permute(0, channel_axis, *range(1, channel_axis))
