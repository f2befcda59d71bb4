"""The RBF kernel coefficient `gamma`, shared by the SVR and kernel ridge heads."""

from typing import Literal

from pydantic import PositiveFloat

from memorability_core.array_type import Array

Gamma = PositiveFloat | Literal["auto", "scale"]


def resolve_gamma(gamma: Gamma, x: Array) -> float:
    """Return `gamma` as a float, computing "auto" and "scale" from `x` as scikit-learn does."""
    if isinstance(gamma, float):
        return gamma
    return 1 / x.shape[1] / (float(x.var() or 1) if gamma == "scale" else 1)
