"""NumPy inference for the regressors of heads. Each `predict` returns an array of shape (rows, targets)."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from memorability_core.array_type import Array
from memorability_scorer.tensors import Tensor, TensorOrQuantized, compute_squared_distances


class DenseRegressor(BaseModel, frozen=True):
    """A multilayer perceptron with ReLU activations between layers. With one layer, it is a linear model."""

    form: Literal["dense"] = "dense"
    weights: list[Tensor]
    biases: list[Tensor]

    def predict(self, x: Array) -> Array:
        for layer_index, (weights, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0) if layer_index else x) @ weights + bias
        return x


class KernelRegressor(BaseModel, frozen=True):
    """An SVR or kernel ridge model with an RBF kernel.

    All targets share the support vectors in `support`. `dual` has one column of coefficients per target.
    """

    form: Literal["kernel"] = "kernel"
    support: TensorOrQuantized
    dual: Tensor
    gammas: list[float]
    intercepts: list[float]

    def predict(self, x: Array) -> Array:
        distances = compute_squared_distances(x, self.support)
        columns = [
            np.exp(-gamma * distances) @ dual_coefficients
            for gamma, dual_coefficients in zip(self.gammas, self.dual.T, strict=True)
        ]
        return np.stack(columns, 1) + self.intercepts


class RecurrentRegressor(BaseModel, frozen=True):
    """A token embedding, a simple tanh RNN, and dense layers (`top`) applied to the final hidden state."""

    form: Literal["recurrent"] = "recurrent"
    embedding: Tensor
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor
    top: DenseRegressor

    def predict(self, x: Array) -> Array:
        """Return the scores for `x`, which contains token ids and has shape (captions, time steps)."""
        hidden_state = np.zeros((len(x), len(self.bias)))
        for token_ids in x.astype(int).T:
            hidden_state = np.tanh(
                self.embedding[token_ids] @ self.kernel + hidden_state @ self.recurrent_kernel + self.bias
            )
        return self.top.predict(hidden_state)


Regressor = Annotated[DenseRegressor | KernelRegressor | RecurrentRegressor, Field(discriminator="form")]
