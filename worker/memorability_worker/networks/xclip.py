"""X-CLIP's video and text towers as torch modules from transformers."""

from pathlib import Path

from torch import Tensor, nn

from memorability_worker.networks.hub import load_pretrained_model
from memorability_worker.networks.normalization import FrameNormalizer


class XClipVideoTower(nn.Module):
    """X-CLIP's video encoder, which returns one embedding per stack of frames."""

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        model = load_pretrained_model("XCLIPModel", model_directory)
        self.normalise = FrameNormalizer()
        self.tower, self.project, self.integrate = model.vision_model, model.visual_projection, model.mit

    def forward(self, stacks: Tensor) -> tuple[Tensor]:
        frame_embeddings = self.project(self.tower(self.normalise(stacks.flatten(0, 1)))[1])
        return (self.integrate(frame_embeddings.unflatten(0, stacks.shape[:2]))[1],)


class XClipTextTower(nn.Module):
    """X-CLIP's text encoder, which returns one embedding per caption."""

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        model = load_pretrained_model("XCLIPModel", model_directory)
        self.tower, self.project = model.text_model, model.text_projection

    def forward(self, token_ids: Tensor) -> tuple[Tensor]:
        return (self.project(self.tower(token_ids)[1]),)
