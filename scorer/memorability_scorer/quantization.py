"""Per-column 4-bit quantization of matrices. A value takes 4 bits on disk and 8 bits in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from memorability_core.array_type import Array

MAX_LEVEL = 15  # A column has 16 levels, from 0 to 15.
_BLOCK_ROW_COUNT = 64  # A block of this size fits in the CPU cache as float64.


def compute_unrounded_levels(matrix: Array) -> tuple[Array, Array]:
    """Return the unrounded quantization level of each value in `matrix`, and the quantization grid.

    The grid has shape (2, columns): each column's minimum and its step size.
    """
    minimum, step = grid = np.stack([matrix.min(0), np.ptp(matrix, axis=0) / MAX_LEVEL])
    return (matrix - minimum) / np.where(step > 0, step, 1), grid


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix of uint8 `levels` from 0 to 15, which represents `grid[0] + levels * grid[1]`."""

    levels: Array
    grid: Array

    @classmethod
    def from_floats(cls, matrix: Array) -> Self:
        """Quantize `matrix` by rounding each value to the nearest level of its column."""
        levels, grid = compute_unrounded_levels(matrix)
        return cls(np.round(levels).astype(np.uint8), grid)

    @classmethod
    def from_packed(cls, packed_levels: Array, grid: Array) -> Self:
        """Create a matrix from `packed_levels`, as `pack_levels` returns them, and their `grid`."""
        return cls(np.hstack([packed_levels >> 4, packed_levels & 15]), grid)

    def pack_levels(self) -> Array:
        """Return the levels packed two per byte, with the left half of the columns in the high 4 bits.

        The column count must be even.
        """
        left, right = np.hsplit(self.levels, 2)
        return np.ascontiguousarray(left << 4 | right)

    def to_floats(self) -> Array:
        """Return the dequantized matrix."""
        return self.grid[0] + self.levels * self.grid[1]

    def _split_into_blocks(self) -> list[Array]:
        return np.split(self.levels, range(_BLOCK_ROW_COUNT, len(self.levels), _BLOCK_ROW_COUNT))

    @cached_property
    def _squared_norms(self) -> Array:
        """The squared L2 norm of each dequantized row after subtracting the column minima."""
        return np.concatenate([np.square(block) @ self.grid[1] ** 2 for block in self._split_into_blocks()])

    def compute_squared_distances(self, rows: Array) -> Array:
        """Return the squared Euclidean distances between `rows` and this matrix's rows.

        The levels are converted to floats one block at a time.
        """
        rows = rows - self.grid[0]
        scaled_rows = rows * self.grid[1]
        dot_products = np.hstack(
            [scaled_rows @ block.astype(np.float64).T for block in self._split_into_blocks()]
        )
        return np.maximum((rows**2).sum(1, keepdims=True) - 2 * dot_products + self._squared_norms, 0)


def quantize_matrix(matrix: Array) -> Array:
    """Return `matrix` as floats, with each value rounded to the nearest of its column's 16 levels.

    A bundle stores such a matrix in 4 bits per value if it is large and its column count is even.
    """
    return QuantizedMatrix.from_floats(matrix).to_floats()
