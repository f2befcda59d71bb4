"""The caption RNN of Sun and Zhang (2018), with Keras's weight initialization and RMSprop defaults."""

import torch
from pydantic import Field
from torch import Tensor, nn

from memorability_core.array_type import Array
from memorability_scorer.regressors import RecurrentRegressor
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.heads.training_loop import (
    TrainingLoopOptions,
    create_glorot_layer,
    to_array,
    to_dense,
    train_network,
)


class Options(TrainingLoopOptions, frozen=True):
    """The hyperparameters of the `rnn` head. `l1` and `l2` penalize the weights of the hidden dense layer."""

    epochs: int = Field(10, ge=1)
    batch_size: int = Field(20, ge=1)
    l1: float = Field(0.001, ge=0)
    l2: float = Field(0.004, ge=0)


class CaptionRnn(nn.Module):
    """An embedding, a simple RNN and two dense layers that map token IDs to one score per target."""

    def __init__(self, vocabulary_size: int, target_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 15)
        self.rnn = nn.RNN(15, 10, batch_first=True)
        self.hidden, self.last = create_glorot_layer(10, 10), create_glorot_layer(10, target_count)
        self.rnn_parameters = dict(self.rnn.named_parameters())
        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)
        nn.init.xavier_uniform_(self.rnn_parameters["weight_ih_l0"])
        nn.init.orthogonal_(self.rnn_parameters["weight_hh_l0"])
        nn.init.zeros_(self.rnn_parameters["bias_ih_l0"])
        # Keras has one bias vector and torch has two, so freeze the second at zero.
        nn.init.zeros_(self.rnn_parameters["bias_hh_l0"]).requires_grad_(False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.last(self.hidden(self.rnn(self.embedding(tokens))[1][0]).relu())


def train_model(training_data: TrainingData, x: Array, options: Options) -> CaptionRnn:
    """Train a `CaptionRnn` on the token IDs `x`, by minimizing the regularized mean absolute error."""
    torch.manual_seed(training_data.seed)
    network = CaptionRnn(int(x.max()) + 1, training_data.labels.shape[1])

    def compute_loss(residuals: Tensor) -> Tensor:
        weights = network.hidden.weight
        return residuals.abs().mean() + options.l1 * weights.abs().sum() + options.l2 * weights.square().sum()

    optimizer = torch.optim.RMSprop(
        network.parameters(), options.learning_rate, alpha=0.9, eps=1e-7, foreach=True
    )
    train_network(
        network, network.last, torch.tensor(x).long(), training_data.labels, optimizer, compute_loss, options
    )
    return network


def fit(training_data: TrainingData, x: Array, options: Options) -> RecurrentRegressor:
    """Train the RNN on the token IDs `x`, and return its weights as a NumPy regressor."""
    network = train_model(training_data, x, options)
    return RecurrentRegressor(
        embedding=to_array(network.embedding.weight),
        kernel=to_array(network.rnn_parameters["weight_ih_l0"]).T,
        recurrent_kernel=to_array(network.rnn_parameters["weight_hh_l0"]).T,
        bias=to_array(network.rnn_parameters["bias_ih_l0"]),
        top=to_dense([network.hidden, network.last]),
    )
