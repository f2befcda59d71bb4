"""Conversion of torch modules to OpenVINO model files, which run without torch."""

__lazy_modules__ = ["torch"]

import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import openvino
import torch

from memorability_core.errors import MemorabilityError
from memorability_core.hashing import hash_file
from memorability_worker.runtimes.network import NetworkDefinition

_CHECKSUM_SUFFIX = ".sha256"


def _hash_model(model_path: Path) -> str:
    """Return the concatenated hashes of the XML file `model_path` and its .bin weights file."""
    return hash_file(model_path) + hash_file(model_path.with_suffix(".bin"))


def is_model_intact(model_path: Path) -> bool:
    """Return whether `model_path` and its weights match the checksum that `convert_network` wrote."""
    with suppress(OSError, MemorabilityError):
        return model_path.with_suffix(_CHECKSUM_SUFFIX).read_bytes() == _hash_model(model_path).encode()
    return False


def convert_network(network: NetworkDefinition, model_path: Path) -> None:
    """Convert `network` to OpenVINO, and save it at `model_path` with a checksum.

    The parent directory of `model_path` is created atomically.
    """
    module, example_input = network.load_module().eval(), network.create_probe_batch()[:1].copy()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = openvino.convert_model(torch.export.export(module, (torch.from_numpy(example_input),)))
    model.reshape(list(example_input.shape))
    model_path.parents[1].mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(dir=model_path.parents[1], prefix=".partial"))
    try:
        staging_path = staging_directory / model_path.name
        openvino.save_model(model, staging_path, compress_to_fp16=False)
        staging_path.with_suffix(_CHECKSUM_SUFFIX).write_text(_hash_model(staging_path))
        with suppress(OSError):  # Another worker finished first.
            staging_directory.rename(model_path.parent)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
