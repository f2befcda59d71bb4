"""Tensor fields for manifests, and array operations.

The manifest's JSON stores each tensor's name, and a safetensors file stores its data.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from memorability_core.array_type import Array
from memorability_scorer.quantization import QuantizedMatrix

_LARGE_MATRIX_SIZE = 20_000
_GRID_SUFFIX = "-grid"


@dataclass
class TensorContext:
    """The pydantic context for loading or dumping tensors.

    `arrays` maps tensor names to data. Large matrices that are not quantized are dumped as `large_dtype`.
    """

    arrays: dict[str, Array] = field(default_factory=dict)
    large_dtype: type = np.float32


def _load_stored_tensor(value: object, info: ValidationInfo) -> Array | QuantizedMatrix:
    """Return the tensor named `value` from `info.context`, without dequantizing it.

    Convert a `value` that is not a string to a float64 array. Raise `ValueError` for an unknown name.
    """
    if not isinstance(value, str):
        return np.asarray(value, np.float64)
    if not info.context or value not in info.context.arrays:
        raise ValueError(f"no tensor named {value!r}")
    array, grid = info.context.arrays[value], info.context.arrays.get(value + _GRID_SUFFIX)
    return np.asarray(array, np.float64) if grid is None else QuantizedMatrix.from_packed(array, grid)


def _dequantize_matrix(matrix: Array | QuantizedMatrix) -> Array:
    return matrix.to_floats() if isinstance(matrix, QuantizedMatrix) else matrix


def _load_float_tensor(value: object, info: ValidationInfo) -> Array:
    return _dequantize_matrix(_load_stored_tensor(value, info))


def _dump_tensor(value: Array | QuantizedMatrix, info: SerializationInfo) -> str:
    """Add `value` to the arrays of `info.context`, and return its tensor name.

    A large matrix is packed into 4 bits per value if that is lossless.
    """
    array, tensor_context = _dequantize_matrix(value), info.context
    assert isinstance(tensor_context, TensorContext)
    is_large = array.size > _LARGE_MATRIX_SIZE and array.ndim == 2 and min(array.shape) > 2
    arrays_by_suffix: dict[str, Array] = {
        "": np.ascontiguousarray(array, tensor_context.large_dtype if is_large else np.float64)
    }
    if is_large and array.shape[1] % 2 == 0:
        quantized = QuantizedMatrix.from_floats(array)
        if np.allclose(quantized.to_floats(), array, rtol=1e-12, atol=1e-12):
            arrays_by_suffix = {"": quantized.pack_levels(), _GRID_SUFFIX: quantized.grid}
    # The name is a content hash, so an array shared by several heads is stored once.
    digest = hashlib.sha256(
        b"".join(stored_array.tobytes() for stored_array in arrays_by_suffix.values())
    ).hexdigest()
    name = "x".join(map(str, array.shape)) + "-" + digest[:12]
    tensor_context.arrays |= {
        name + suffix: stored_array for suffix, stored_array in arrays_by_suffix.items()
    }
    return name


Tensor = Annotated[Array, PlainValidator(_load_float_tensor), PlainSerializer(_dump_tensor)]
TensorOrQuantized = Annotated[
    Array | QuantizedMatrix, PlainValidator(_load_stored_tensor), PlainSerializer(_dump_tensor)
]


def l2_normalize(rows: Array) -> Array:
    """Return `rows` scaled to unit L2 norm along the last axis. Zero rows stay zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def compute_squared_distances(first: Array, second: Array | QuantizedMatrix) -> Array:
    """Return the pairwise squared Euclidean distances, with shape (rows of `first`, rows of `second`)."""
    if isinstance(second, QuantizedMatrix):
        return second.compute_squared_distances(first)
    distances = first @ second.T
    distances *= -2
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    distances += np.einsum("ij,ij->i", second, second)
    return np.maximum(distances, 0, out=distances)


def compute_group_means(group_indices: Array, values: Array, group_count: int) -> Array:
    """Return the mean row of `values` for each of `group_count` groups, with NaN for an empty group.

    `group_indices` gives the group of each row.
    """
    sums = np.zeros((group_count, *values.shape[1:]))
    np.add.at(sums, group_indices, values)
    group_sizes = np.bincount(group_indices, minlength=group_count).reshape(-1, *[1] * (values.ndim - 1))
    return sums / np.where(group_sizes > 0, group_sizes, np.nan)
