"""Loads pretrained checkpoints without executing pickled code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from memorability_core.errors import ErrorCode, MemorabilityError, format_name_list


class _HistoryBufferStub:
    """A stub for the `HistoryBuffer` of training losses that OpenMMLab pickles with its weights."""


def _ignore_getattr(instance: object, name: object) -> None:
    """Return None, as a safe replacement for the `getattr` that a pickled `HistoryBuffer` calls."""


_reconstruct_array = np.empty(0).__reduce__()[0]
_create_scalar = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    (_HistoryBufferStub, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_ignore_getattr, "builtins.getattr"),
    (_create_scalar, "numpy.core.multiarray.scalar"),
    _create_scalar,
    (_reconstruct_array, "numpy.core.multiarray._reconstruct"),
    _reconstruct_array,
    np.ndarray,
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
    np.dtypes.Int64DType,
]


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the state dict in the safetensors or torch checkpoint at `path`.

    Raise `MemorabilityError` if the file is invalid or contains objects outside `_SAFE_GLOBALS` and torch's
    allowlist.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        state_dict = checkpoint.get("state_dict", checkpoint.get("model_state", checkpoint))
        return {key.removeprefix("module."): tensor.detach() for key, tensor in state_dict.items()}
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        KeyError,
        AttributeError,
    ) as error:
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            f"{path} is not a weights-only checkpoint. Save the network's state_dict.",
        ) from error


def load_validated_state_dict[M: nn.Module](
    network: M, state_dict: Mapping[str, Tensor], ignored_prefixes: tuple[str, ...] = ()
) -> M:
    """Load `state_dict` into `network`, and return `network` in evaluation mode.

    Raise `MemorabilityError` unless their keys and shapes match. Keys that start with one of
    `ignored_prefixes`, and batch norm counters, are not compared.
    """

    def get_tensor_shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
        return {
            (key, tuple(tensor.shape))
            for key, tensor in tensors.items()
            if not key.startswith(ignored_prefixes) and not key.endswith("num_batches_tracked")
        }

    mismatched_shapes = get_tensor_shapes(network.state_dict()) ^ get_tensor_shapes(state_dict)
    if mismatched_keys := sorted({key for key, _ in mismatched_shapes}):
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            "The checkpoint does not match the network. Keys that are missing, unexpected or of the "
            f"wrong shape: {format_name_list(mismatched_keys, 5)}.",
        )
    network.load_state_dict(state_dict, strict=False)
    return network.eval()
