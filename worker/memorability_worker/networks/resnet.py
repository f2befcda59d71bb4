"""A bottleneck ResNet without its classifier."""

from collections.abc import Mapping

from torch import Tensor, nn

from memorability_worker.networks.checkpoints import load_validated_state_dict
from memorability_worker.networks.normalization import FrameNormalizer


class PooledResNet(nn.Module):
    """A ResNet that returns one pooled vector per frame. Its depth is inferred from `state_dict`."""

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        from torchvision.models.resnet import Bottleneck, ResNet

        super().__init__()
        blocks_by_stage = [
            {key.split(".")[1] for key in state_dict if key.startswith(f"layer{stage}.")}
            for stage in (1, 2, 3, 4)
        ]
        resnet = ResNet(Bottleneck, [max(1, len(blocks)) for blocks in blocks_by_stage])
        resnet.fc = nn.Identity()
        self.normalise = FrameNormalizer()
        self.resnet: nn.Module = load_validated_state_dict(resnet, state_dict, ignored_prefixes=("fc.",))

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        return (self.resnet(self.normalise(frames)),)
