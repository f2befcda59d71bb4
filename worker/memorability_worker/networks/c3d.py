"""C3D (Tran et al., 2015) with its classifier. Layers are named as in MMAction2's checkpoint."""

from torch import Tensor, nn
from torch.nn import functional

from memorability_worker.networks.normalization import FrameNormalizer

_OUTPUT_CHANNELS_BY_LAYER = {
    "1a": 64,
    "2a": 128,
    "3a": 256,
    "3b": 256,
    "4a": 512,
    "4b": 512,
    "5a": 512,
    "5b": 512,
}
# The kernel size, which is also the stride, and the padding of each max pooling layer.
_POOLING_AFTER_LAYER: dict[str, tuple[int | tuple[int, ...], int | tuple[int, ...]]] = {
    "1a": ((1, 2, 2), 0),
    "2a": (2, 0),
    "3b": (2, 0),
    "4b": (2, 0),
    "5b": (2, (0, 1, 1)),
}


class C3dNetwork(nn.Module):
    """The C3D classifier, which maps stacks of shape (batch, 16, 112, 112, 3) to 101 class probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.normalise = FrameNormalizer((104, 117, 128), 1)
        self.backbone = nn.ModuleDict()
        for in_channels, (layer_name, out_channels) in zip(
            [3, *_OUTPUT_CHANNELS_BY_LAYER.values()], _OUTPUT_CHANNELS_BY_LAYER.items(), strict=False
        ):
            self.backbone[f"conv{layer_name}"] = nn.ModuleDict(
                {"conv": nn.Conv3d(in_channels, out_channels, 3, padding=1)}
            )
        self.backbone.update({"fc6": nn.Linear(8192, 4096), "fc7": nn.Linear(4096, 4096)})
        self.cls_head = nn.ModuleDict({"fc_cls": nn.Linear(4096, 101)})

    def forward(self, stacks: Tensor) -> tuple[Tensor]:
        x = self.normalise(stacks)
        for layer_name in _OUTPUT_CHANNELS_BY_LAYER:
            x = self.backbone.get_submodule(f"conv{layer_name}.conv")(x).relu()
            if layer_name in _POOLING_AFTER_LAYER:
                kernel_size, padding = _POOLING_AFTER_LAYER[layer_name]
                x = functional.max_pool3d(x, kernel_size, kernel_size, padding)
        x = self.backbone["fc7"](self.backbone["fc6"](x.flatten(1)).relu()).relu()
        return (self.cls_head["fc_cls"](x).softmax(1),)
