"""Quantizes support vectors to 16 levels with error diffusion, so that the errors cancel in predictions.

To first order, quantization adds the dual-weighted sum of the errors to the gradient of the prediction.
Out-of-distribution inputs are the most sensitive: rounding to the nearest level shifts the scores of real
video by a tenth of their standard deviation.
"""

import numpy as np

from memorability_core.array_type import Array
from memorability_scorer.quantization import MAX_LEVEL, QuantizedMatrix, compute_unrounded_levels

ERROR_DIFFUSION_ROW_COUNT = 30  # The number of average-weight rows over which an error is compensated.


def quantize_support_vectors(support_vectors: Array, dual_coefficients: Array) -> Array:
    """Return `support_vectors` quantized per column, with each row compensating the accumulated error.

    Rows are processed by descending norm of `dual_coefficients`, so that the last rows add the least error.
    """
    levels, grid = compute_unrounded_levels(support_vectors)
    weights = dual_coefficients / np.maximum(np.sqrt((dual_coefficients**2).mean(0)), 1e-30)
    squared_norms = (weights**2).sum(1)
    accumulated_error = np.zeros((dual_coefficients.shape[1], support_vectors.shape[1]))
    for row_index in np.argsort(-squared_norms):
        exact_row = levels[row_index]
        correction = (
            weights[row_index] @ accumulated_error / (squared_norms[row_index] + ERROR_DIFFUSION_ROW_COUNT)
        )
        # A column's minimum and maximum define its grid, so they are not corrected.
        is_extremum = np.abs(exact_row - MAX_LEVEL / 2) > MAX_LEVEL / 2 - 1e-6
        rounded_row = np.clip(np.round(exact_row - correction * ~is_extremum), 0, MAX_LEVEL)
        accumulated_error += np.outer(weights[row_index], rounded_row - exact_row)
        levels[row_index] = rounded_row
    return QuantizedMatrix(levels.astype(np.uint8), grid).to_floats()
