"""The feed-forward network of Sun and Zhang (2018)."""

import torch
from pydantic import Field
from torch import Tensor, nn

from memorability_core.array_type import Array
from memorability_scorer.regressors import DenseRegressor
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.heads.training_loop import (
    TrainingLoopOptions,
    create_glorot_layer,
    to_dense,
    train_network,
)


class Options(TrainingLoopOptions, frozen=True):
    """The hyperparameters of the `ann` head. `l2` penalizes the weights of the hidden layers."""

    epochs: int = Field(20, ge=1)
    batch_size: int = Field(32, ge=1)
    l2: float = Field(0.001, ge=0)


def train_model(training_data: TrainingData, x: Array, options: Options) -> nn.Sequential:
    """Train a multilayer perceptron with two hidden layers on `x`, by minimizing L2-regularized MSE."""
    torch.manual_seed(training_data.seed)
    first_layer = create_glorot_layer(x.shape[1], 50)
    second_layer = create_glorot_layer(50, 50)
    output_layer = create_glorot_layer(50, training_data.labels.shape[1])
    network = nn.Sequential(
        first_layer, nn.ReLU(), nn.Dropout(0.1), second_layer, nn.ReLU(), nn.Dropout(0.5), output_layer
    )

    def compute_loss(residuals: Tensor) -> Tensor:
        squared_weight_norm = first_layer.weight.square().sum() + second_layer.weight.square().sum()
        return residuals.square().mean() + options.l2 * squared_weight_norm

    optimizer = torch.optim.Adam(network.parameters(), options.learning_rate, eps=1e-7)
    train_network(
        network,
        output_layer,
        torch.tensor(x, dtype=torch.float32),
        training_data.labels,
        optimizer,
        compute_loss,
        options,
    )
    return network


def fit(training_data: TrainingData, x: Array, options: Options) -> DenseRegressor:
    """Train the network on `x`, and return its linear layers as a NumPy regressor."""
    return to_dense(
        [layer for layer in train_model(training_data, x, options) if isinstance(layer, nn.Linear)]
    )
