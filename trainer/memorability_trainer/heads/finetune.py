"""Fine-tunes a ResNet with a new output layer on key frames, on the GPU if one is available."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import nn

from memorability_core.array_type import Array
from memorability_core.feature_specs import FeatureSpec
from memorability_core.features import MAIN_PART
from memorability_core.progress_bar import show_progress_bar
from memorability_scorer.regressors import DenseRegressor
from memorability_trainer.heads.training_loop import to_dense
from memorability_trainer.recipes.errors import StrictModel
from memorability_worker.extractors import get_latest_revision
from memorability_worker.extractors.cache import ExtractorCache
from memorability_worker.extractors.fine_tuned import FineTunedResNetExtractor
from memorability_worker.networks.checkpoints import read_state_dict
from memorability_worker.networks.resnet import PooledResNet
from memorability_worker.runtimes.torch_runner import limit_torch_threads, use_ieee_fp32
from memorability_worker.weights.downloads import PretrainedWeights


class Options(StrictModel, frozen=True):
    """The hyperparameters of the `finetune` head. `validation_share` is a fraction of the videos."""

    learning_rate: float = Field(1e-4, gt=0)
    epochs: int = Field(15, ge=1)
    batch_size: int = Field(32, ge=2)
    validation_share: float = Field(10 / 75, gt=0, lt=0.5)


@dataclass(frozen=True)
class FineTunedNetwork:
    """A fine-tuned backbone, its feature spec, and its linear output layer."""

    spec: FeatureSpec
    state: bytes  # The backbone's state dict in safetensors format, without the output layer.
    output_layer: DenseRegressor

    def compute_embeddings(self, extractors: ExtractorCache, videos: Sequence[Array]) -> list[Array]:
        """Return one matrix of frame embeddings for each array of key frames in `videos`."""
        extractor = FineTunedResNetExtractor(self.spec, self.state, extractors.settings, extractors.runtime)
        extractor.load_torch_network()
        return [extractor(frames)[MAIN_PART] for frames in videos]


def fine_tune_network(
    extractors: ExtractorCache,
    key_frames: str,
    videos: Sequence[Array],
    labels: Array,
    options: Options,
    seed: int,
) -> FineTunedNetwork:
    """Fine-tune ResNet-101 to predict `labels` from `videos`, which has one array of frames per video.

    `key_frames` is the name of the feature that contains the frames. The returned network has the weights of
    the epoch with the lowest validation loss.
    """
    limit_torch_threads()
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    device = extractors.runtime.device
    pretrained_weights = PretrainedWeights("resnet101", extractors.settings)
    backbone = PooledResNet(read_state_dict(pretrained_weights.fetch_files())).to(device)
    output_layer = nn.Linear(2048, 1, device=device)
    nn.init.zeros_(output_layer.weight)
    nn.init.constant_(output_layer.bias, float(labels.mean()))
    # Freeze the batch normalization statistics: on a small dataset, they would differ between training and
    # inference.
    model = nn.ModuleList([backbone, output_layer]).eval()
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
    shuffled_indices = rng.permutation(len(videos))
    validation_count = max(1, round(len(videos) * options.validation_share))
    validation_pairs, train_pairs = (
        np.array(
            [
                (video_index, frame_index)
                for video_index in video_indices
                for frame_index in range(len(videos[video_index]))
            ]
        )
        for video_indices in (shuffled_indices[:validation_count], shuffled_indices[validation_count:])
    )

    def split_into_batches(pairs: Array) -> list[Array]:
        return np.array_split(pairs, -(-len(pairs) // options.batch_size))

    def compute_squared_errors(pairs: Array) -> torch.Tensor:
        frames = torch.from_numpy(
            np.stack([videos[video_index][frame_index] for video_index, frame_index in pairs])
        ).to(device)
        targets = torch.tensor(labels[pairs[:, 0]], dtype=torch.float32, device=device)
        return (output_layer(backbone(frames)[0])[:, 0] - targets) ** 2

    best_loss, best_state = np.inf, model.state_dict()
    precision_context = use_ieee_fp32() if extractors.settings.precision == "fp32" else nullcontext()
    with (
        precision_context,
        show_progress_bar("Fine-tuning", options.epochs * len(train_pairs)) as update_progress,
    ):
        for _ in range(options.epochs):
            for pairs in split_into_batches(rng.permutation(train_pairs)):
                optimizer.zero_grad()
                compute_squared_errors(pairs).mean().backward()
                optimizer.step()
                update_progress(len(pairs))
            with torch.no_grad():
                validation_loss = sum(
                    compute_squared_errors(pairs).sum().item()
                    for pairs in split_into_batches(validation_pairs)
                )
            if validation_loss < best_loss:
                best_loss = validation_loss
                best_state = {key: value.clone() for key, value in model.state_dict().items()}
    model.load_state_dict(best_state)
    model.cpu()
    state = safetensors.torch.save(
        {key: value.contiguous() for key, value in backbone.resnet.state_dict().items()}
    )
    name = f"tuned-{hashlib.sha256(state).hexdigest()[:16]}"
    spec = FeatureSpec(
        name=name, version=f"{get_latest_revision(key_frames)}-{key_frames}", key_frames=key_frames
    )
    return FineTunedNetwork(spec, state, to_dense([output_layer]))
