"""Shared code of the ANN and RNN heads: Keras-style initialization, and a loop that masks missing labels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from memorability_core.array_type import Array
from memorability_scorer.regressors import DenseRegressor
from memorability_trainer.recipes.errors import StrictModel


class TrainingLoopOptions(StrictModel, frozen=True):
    """The hyperparameters that `train_network` and the optimizers of the neural heads use."""

    epochs: int = Field(ge=1)
    batch_size: int = Field(ge=1)
    learning_rate: float = Field(0.001, gt=0)
    standardise_target: bool = False


def create_glorot_layer(in_features: int, out_features: int) -> nn.Linear:
    """Return a linear layer with Glorot uniform weights and zero bias, as in Keras."""
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().numpy().astype(np.float64)


def to_dense(layers: Sequence[nn.Linear]) -> DenseRegressor:
    return DenseRegressor(
        weights=[to_array(layer.weight).T for layer in layers],
        biases=[to_array(layer.bias) for layer in layers],
    )


def train_network(
    network: nn.Module,
    output_layer: nn.Linear,
    x: Tensor,
    labels: Array,
    optimizer: torch.optim.Optimizer,
    loss_function: Callable[[Tensor], Tensor],
    options: TrainingLoopOptions,
) -> None:
    """Train `network` in place on `x` and `labels`. `loss_function` receives the residuals of non-NaN labels.

    The labels are centered and optionally standardized, and the inverse transform is folded into
    `output_layer`.
    """
    label_mean = np.nanmean(labels, 0)
    label_scale = (
        np.maximum(np.nanstd(labels, 0), 1e-6) if options.standardise_target else np.ones_like(label_mean)
    )
    y = torch.tensor((labels - label_mean) / label_scale, dtype=torch.float32)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The layers are too small to benefit from multiple threads.
    network.train()
    for _ in range(options.epochs):
        for batch_indices in torch.randperm(len(x)).split(options.batch_size):
            optimizer.zero_grad()
            is_labeled = y[batch_indices].isfinite()
            loss_function(network(x[batch_indices])[is_labeled] - y[batch_indices][is_labeled]).backward()
            optimizer.step()
    network.eval()
    torch.set_num_threads(thread_count)
    with torch.no_grad():
        output_layer.weight.mul_(torch.tensor(label_scale)[:, None])
        output_layer.bias.mul_(torch.tensor(label_scale)).add_(torch.tensor(label_mean))
