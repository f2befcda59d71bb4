"""Writes a bundle directory atomically."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from memorability_core.bundles import (
    MANIFEST_FILENAME,
    MODEL_CARD_FILENAME,
    PREDICTIONS_FILENAME,
    BundleFiles,
)
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.files.outputs import translate_write_errors
from memorability_core.store.base import sync_path
from memorability_scorer.bundle import TENSORS_FILENAME, Manifest
from memorability_scorer.tensors import TensorContext
from memorability_trainer.bundles.predictions import is_predictions_file


def validate_output_directory(output_directory: Path) -> None:
    """Raise `invalid_request` unless `output_directory` is absent, is empty, or contains only a bundle."""
    if not output_directory.exists():
        return
    bundle_file_names = set()
    if (output_directory / MANIFEST_FILENAME).is_file():
        bundle_file_names = {
            MANIFEST_FILENAME,
            MODEL_CARD_FILENAME,
            ".DS_Store",
            *BundleFiles.from_name_or_path(output_directory.resolve()).manifest.sha256,
        }
        bundle_file_names |= (
            {PREDICTIONS_FILENAME} if is_predictions_file(output_directory / PREDICTIONS_FILENAME) else set()
        )
    if not output_directory.is_dir() or any(
        path.name not in bundle_file_names for path in output_directory.iterdir()
    ):
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST,
            f"The output path {output_directory} contains files that are not part of a bundle. "
            "Choose another directory.",
        )


def save_bundle(
    output_directory: Path,
    manifest: Manifest,
    documents: Mapping[str, str],
    network_files: Mapping[str, bytes],
    compact: bool = False,
) -> None:
    """Write `manifest`, its arrays, `documents` and `network_files` to `output_directory`, replacing it.

    `documents` are text files, such as the model card. They are neither hashed nor served, so users may edit
    or delete them. With `compact`, large matrices are stored as float16.
    """
    validate_output_directory(output_directory)
    dtype = np.float16 if compact else np.float32
    manifest.model_dump(context=(tensor_context := TensorContext(large_dtype=dtype)))
    files = {TENSORS_FILENAME: safetensors.numpy.save(tensor_context.arrays), **network_files}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest_json = manifest.model_copy(update={"sha256": hashes}).model_dump_json(
        indent=1, context=TensorContext(large_dtype=dtype)
    )
    files |= {
        name: content.encode()
        for name, content in {**documents, MANIFEST_FILENAME: f"{manifest_json}\n"}.items()
    }
    with translate_write_errors(output_directory):
        _replace_directory(output_directory.resolve(), files)


def _replace_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace `directory` with one that contains `files`. On failure, restore the previous directory."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".partial") as temporary_directory:
        new_directory, old_directory = Path(temporary_directory, "new"), Path(temporary_directory, "old")
        new_directory.mkdir()
        for name, data in files.items():
            (new_directory / name).write_bytes(data)
            sync_path(new_directory / name)
        try:
            if directory.exists():
                directory.rename(old_directory)
            new_directory.rename(directory)
        finally:
            if old_directory.exists() and not directory.exists():
                old_directory.rename(directory)
