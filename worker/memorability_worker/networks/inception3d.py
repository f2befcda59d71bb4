"""Inception-v1 I3D (Carreira and Zisserman, 2017) up to Mixed_5c. Names follow the published checkpoint."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from memorability_worker.networks.normalization import FrameNormalizer

Size3d = tuple[int, int, int]

# Output channels of each block's four branches: 1×1; 1×1 then 3×3; 1×1 then 3×3; pooling then 1×1.
_BRANCH_CHANNELS_BY_BLOCK = {
    "3b": (64, 96, 128, 16, 32, 32),
    "3c": (128, 128, 192, 32, 96, 64),
    "4b": (192, 96, 208, 16, 48, 64),
    "4c": (160, 112, 224, 24, 64, 64),
    "4d": (128, 128, 256, 24, 64, 64),
    "4e": (112, 144, 288, 32, 64, 64),
    "4f": (256, 160, 320, 32, 128, 128),
    "5b": (256, 160, 320, 32, 128, 128),
    "5c": (384, 192, 384, 48, 128, 128),
}
_POOLING_BEFORE_BLOCK: dict[str, tuple[Size3d, Size3d]] = {
    "3b": ((1, 3, 3), (1, 2, 2)),
    "4b": ((3, 3, 3), (2, 2, 2)),
    "5b": ((2, 2, 2), (2, 2, 2)),
}


def _apply_same_padding(x: Tensor, kernel_size: Size3d, stride: Size3d) -> Tensor:
    """Pad `x` as TensorFlow's "SAME" mode does for `kernel_size` and `stride`, with any odd element last."""
    padding: list[int] = []
    for size, axis_kernel_size, axis_stride in zip(map(int, x.shape[2:]), kernel_size, stride, strict=True):
        total_padding = max((math.ceil(size / axis_stride) - 1) * axis_stride + axis_kernel_size - size, 0)
        padding = [total_padding // 2, total_padding - total_padding // 2, *padding]
    return functional.pad(x, padding)


class _SamePaddingMaxPool3d(nn.Module):
    """3D max pooling with TensorFlow's "SAME" padding."""

    def __init__(self, kernel_size: Size3d, stride: Size3d) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool3d(
            _apply_same_padding(x, self.kernel_size, self.stride), self.kernel_size, self.stride
        )


class _ConvBlock3d(nn.Module):
    """A 3D convolution with "SAME" padding, followed by batch normalization and a ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        self.conv3d = nn.Conv3d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding=kernel_size // 2 if stride == 1 else 0,
            bias=False,
        )
        self.bn = nn.BatchNorm3d(out_channels, eps=0.001)

    def forward(self, x: Tensor) -> Tensor:
        if self.stride > 1:
            x = _apply_same_padding(x, (self.kernel_size,) * 3, (self.stride,) * 3)
        return functional.relu(self.bn(self.conv3d(x)))


class _InceptionBlock(nn.Module):
    """An Inception block, which concatenates the outputs of four parallel branches."""

    def __init__(self, in_channels: int, branch_channels: tuple[int, ...]) -> None:
        super().__init__()
        self.b0 = _ConvBlock3d(in_channels, branch_channels[0], 1)
        self.b1a = _ConvBlock3d(in_channels, branch_channels[1], 1)
        self.b1b = _ConvBlock3d(branch_channels[1], branch_channels[2], 3)
        self.b2a = _ConvBlock3d(in_channels, branch_channels[3], 1)
        self.b2b = _ConvBlock3d(branch_channels[3], branch_channels[4], 3)
        self.b3b = _ConvBlock3d(in_channels, branch_channels[5], 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.max_pool3d(x, 3, 1, 1)  # x follows a ReLU, so this equals padding with zeros.
        return torch.cat([self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(pooled)], 1)


class Inception3d(nn.Module):
    """The I3D network, which maps stacks of shape (batch, time, height, width, 3) to (batch, 1024)."""

    def __init__(self) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            Conv3d_1a_7x7=_ConvBlock3d(3, 64, 7, 2),
            pool_2a=_SamePaddingMaxPool3d((1, 3, 3), (1, 2, 2)),
            Conv3d_2b_1x1=_ConvBlock3d(64, 64, 1),
            Conv3d_2c_3x3=_ConvBlock3d(64, 192, 3),
        )
        channel_count = 192
        for block_name, branch_channels in _BRANCH_CHANNELS_BY_BLOCK.items():
            if block_name in _POOLING_BEFORE_BLOCK:
                layers[f"pool_{block_name}"] = _SamePaddingMaxPool3d(*_POOLING_BEFORE_BLOCK[block_name])
            layers[f"Mixed_{block_name}"] = _InceptionBlock(channel_count, branch_channels)
            channel_count = branch_channels[0] + branch_channels[2] + branch_channels[4] + branch_channels[5]
        self.normalise = FrameNormalizer(127.5, 127.5)
        self.layers = nn.Sequential(layers)

    def forward(self, stacks: Tensor) -> tuple[Tensor]:
        return (self.layers(self.normalise(stacks)).mean((2, 3, 4)),)
