"""Inference with torch, for GPUs and for networks that are not converted to OpenVINO."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from memorability_core.array_type import Array
from memorability_core.cpu_count import CPU_COUNT
from memorability_worker.runtimes.network import DeviceOutOfMemoryError
from memorability_worker.runtimes.precision import (
    FULL_PRECISION,
    MIN_COSINE_SIMILARITY,
    are_outputs_finite,
    compute_min_cosine_similarity,
)

log = logging.getLogger(__name__)


def limit_torch_threads() -> None:
    """Limit torch's thread count to the number of CPUs available to this process."""
    torch.set_num_threads(min(torch.get_num_threads(), CPU_COUNT))


@contextmanager
def use_ieee_fp32() -> Iterator[None]:
    """Use IEEE fp32 arithmetic within the block. By default, cuDNN rounds a convolution's inputs to TF32."""
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operators += [backends.mkldnn.matmul, backends.mkldnn.conv]
    previous_precisions = [operator.fp32_precision for operator in operators]
    for operator in operators:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operator, precision in zip(operators, previous_precisions, strict=True):
            operator.fp32_precision = precision


class TorchRunner:
    """A `NetworkRunner` that uses torch on `device`.

    On CUDA with `allow_reduced_precision`, it runs in fp16 until a validated batch disagrees with fp32.
    """

    MIN_VALIDATED_ROW_COUNT = 8

    def __init__(self, module: nn.Module, device: str, allow_reduced_precision: bool) -> None:
        limit_torch_threads()
        self._device = torch.device(device)
        self._module = module.eval().to(self._device)
        self._validated_row_count = 0
        self.uses_fp16 = allow_reduced_precision and self._device.type == "cuda"
        self.lowest_precision = "fp16" if self.uses_fp16 else FULL_PRECISION

    @property
    def description(self) -> str:
        return f"torch {'fp16' if self.uses_fp16 else FULL_PRECISION}"

    def __call__(self, batch: Array) -> list[Array]:
        try:
            return self._run_with_precision_check(batch)
        except torch.OutOfMemoryError:
            pass
        # Free the cache outside the except block, whose traceback still references the tensors.
        torch.cuda.empty_cache()
        raise DeviceOutOfMemoryError

    def _run_with_precision_check(self, batch: Array) -> list[Array]:
        """Return the outputs for `batch`, switching permanently to fp32 if fp16 disagrees with it.

        The comparison covers the first `MIN_VALIDATED_ROW_COUNT` rows and any batch with non-finite output.
        """
        outputs = self._run_forward_pass(batch, self.uses_fp16)
        if self.uses_fp16 and (
            self._validated_row_count < self.MIN_VALIDATED_ROW_COUNT or not are_outputs_finite(outputs)
        ):
            self._validated_row_count += len(batch)
            fp32_outputs = self._run_forward_pass(batch, use_fp16=False)
            if not compute_min_cosine_similarity(outputs, fp32_outputs) >= MIN_COSINE_SIMILARITY:
                log.warning("Half precision disagrees with full precision, which will be used from now on.")
                self.uses_fp16 = False
                return fp32_outputs
        return outputs

    @torch.inference_mode()
    def _run_forward_pass(self, batch: Array, use_fp16: bool) -> list[Array]:
        tensor = torch.from_numpy(batch)
        if self._device.type == "cuda":
            tensor = tensor.pin_memory()
        with torch.autocast("cuda", torch.float16) if use_fp16 else use_ieee_fp32():
            outputs = self._module(tensor.to(self._device, non_blocking=self._device.type == "cuda"))
        return [output.float().cpu().numpy() for output in outputs]
