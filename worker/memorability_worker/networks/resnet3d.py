"""A ResNet-50 inflated in time, without its classifier. Layers are named as in PyTorchVideo's checkpoint."""

from collections import OrderedDict

from torch import Tensor, nn

from memorability_worker.networks.normalization import FrameNormalizer


def _create_named_sequential(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _create_conv3d(
    in_channels: int,
    out_channels: int,
    temporal_kernel_size: int = 1,
    spatial_kernel_size: int = 1,
    stride: int = 1,
) -> nn.Conv3d:
    """Return a padded 3D convolution without bias. `stride` applies only to the spatial axes."""
    padding = (temporal_kernel_size // 2, spatial_kernel_size // 2, spatial_kernel_size // 2)
    return nn.Conv3d(
        in_channels,
        out_channels,
        (temporal_kernel_size, spatial_kernel_size, spatial_kernel_size),
        (1, stride, stride),
        padding,
        bias=False,
    )


class _BottleneckBlock(nn.Module):
    """A residual bottleneck block with `4 * bottleneck_channels` output channels."""

    def __init__(
        self, in_channels: int, bottleneck_channels: int, temporal_kernel_size: int, stride: int
    ) -> None:
        super().__init__()
        has_projection = in_channels != 4 * bottleneck_channels
        self.branch1_conv = (
            _create_conv3d(in_channels, 4 * bottleneck_channels, stride=stride)
            if has_projection
            else nn.Identity()
        )
        self.branch1_norm = nn.BatchNorm3d(4 * bottleneck_channels) if has_projection else nn.Identity()
        self.branch2 = _create_named_sequential(
            conv_a=_create_conv3d(in_channels, bottleneck_channels, temporal_kernel_size),
            norm_a=nn.BatchNorm3d(bottleneck_channels),
            relu_a=nn.ReLU(),
            conv_b=_create_conv3d(
                bottleneck_channels, bottleneck_channels, spatial_kernel_size=3, stride=stride
            ),
            norm_b=nn.BatchNorm3d(bottleneck_channels),
            relu_b=nn.ReLU(),
            conv_c=_create_conv3d(bottleneck_channels, 4 * bottleneck_channels),
            norm_c=nn.BatchNorm3d(4 * bottleneck_channels),
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        return (self.branch1_norm(self.branch1_conv(feature_maps)) + self.branch2(feature_maps)).relu()


def _create_stage(
    in_channels: int, bottleneck_channels: int, stride: int, temporal_kernel_sizes: list[int]
) -> nn.Module:
    """Return one bottleneck block for each of `temporal_kernel_sizes`. Only the first uses `stride`."""
    first_block = _BottleneckBlock(in_channels, bottleneck_channels, temporal_kernel_sizes[0], stride)
    return _create_named_sequential(
        res_blocks=nn.Sequential(
            first_block,
            *(
                _BottleneckBlock(4 * bottleneck_channels, bottleneck_channels, kernel_size, 1)
                for kernel_size in temporal_kernel_sizes[1:]
            ),
        )
    )


class ResNet3d(nn.Module):
    """The I3D ResNet-50, which maps stacks of shape (batch, time, height, width, 3) to (batch, 2048)."""

    CLASSIFIER_PREFIX = "blocks.6.proj"

    def __init__(self) -> None:
        super().__init__()
        self.normalise = FrameNormalizer(0.45 * 255, 0.225 * 255)
        self.blocks = nn.Sequential(
            _create_named_sequential(
                conv=_create_conv3d(3, 64, temporal_kernel_size=5, spatial_kernel_size=7, stride=2),
                norm=nn.BatchNorm3d(64),
                relu=nn.ReLU(),
                pool=nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
            ),
            _create_stage(64, 64, 1, [3, 3, 3]),
            nn.MaxPool3d((2, 1, 1)),
            _create_stage(256, 128, 2, [3, 1, 3, 1]),
            _create_stage(512, 256, 2, [3, 1, 3, 1, 3, 1]),
            _create_stage(1024, 512, 2, [1, 3, 1]),
        )

    def forward(self, stacks: Tensor) -> tuple[Tensor]:
        return (self.blocks(self.normalise(stacks)).mean((2, 3, 4)),)
