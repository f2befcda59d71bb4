"""Model files from the Hugging Face Hub: configuration, tokenizers and safetensors, never code or pickles."""

__lazy_modules__ = ["huggingface_hub"]

import re
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import FEATURE_PATTERN

COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
_MAX_TIMEOUT_SECONDS = 24 * 3600
_MODEL_PATTERNS = ["config.json", "preprocessor_config.json", "processor_config.json", "model*.safetensors*"]
_TOKENIZER_PATTERNS = ["*.json", "*.model", "merges.txt"]


def _download_snapshot(repo: str, revision: str, patterns: list[str], offline: bool = False) -> Path:
    # httpcore2 2.19 raises OverflowError for a timeout of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, local_files_only=offline))


def _has_required_files(directory: Path, tokenizer_file: str | None) -> bool:
    """Return whether `directory` has a configuration, every weight shard and any `tokenizer_file`."""
    required_names = ["config.json", *(["tokenizer_config.json", tokenizer_file] if tokenizer_file else [])]
    stems = [path.stem for path in directory.glob("model*.safetensors") if path.exists()]
    # Shards are named model-00001-of-00002.safetensors.
    shard_counts = {int(stem.rpartition("-of-")[2]) for stem in stems if re.search(r"-of-\d+$", stem)}
    has_weights = "model" in stems or shard_counts == {len(stems)}
    return has_weights and all((directory / name).is_file() for name in required_names)


def find_cached_snapshot(repo: str, commit: str, tokenizer_file: str | None = None) -> Path | None:
    """Return the directory of `repo` at `commit` in the Hub cache, or None if it is absent or incomplete.

    `tokenizer_file` is given for a built-in model, whose required files are known. The cache's documented
    layout then suffices, which avoids the slow import of the library's downloader.
    """
    directory = Path(constants.HF_HUB_CACHE, f"models/{repo}".replace("/", "--"), "snapshots", commit)
    if not _has_required_files(directory, tokenizer_file):
        return None
    if tokenizer_file:
        return directory
    try:
        # A backbone's preprocessor files are optional, so only the library can tell that one is missing.
        return _download_snapshot(repo, commit, _MODEL_PATTERNS, offline=True)
    except OSError:
        return None


def fetch_snapshot(name: str, tokenizer_file: str | None = None) -> Path:
    """Return the directory of the model `name`, downloading it if needed. The directory's name is the commit.

    `name` is OWNER/MODEL or OWNER/MODEL@REVISION. With `tokenizer_file`, the tokenizer is downloaded too.
    """
    repo, _, revision = name.partition("@")
    if not re.match(FEATURE_PATTERN, repo) or "--" in repo or ".." in name:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH, f"{name!r} is not a valid model name. Use the form OWNER/MODEL."
        )
    if COMMIT_PATTERN.fullmatch(revision) and (
        directory := find_cached_snapshot(repo, revision, tokenizer_file)
    ):
        return directory
    try:
        patterns = _MODEL_PATTERNS + (_TOKENIZER_PATTERNS if tokenizer_file else [])
        directory = _download_snapshot(repo, revision or "main", patterns)
    except (OSError, ValueError) as error:
        raise MemorabilityError(
            ErrorCode.WEIGHTS_MISSING,
            f"{name} could not be downloaded from Hugging Face. Check the name and the network.",
        ) from error
    if not _has_required_files(directory, tokenizer_file):
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            f"{name} has no config.json with a model.safetensors. Other formats could run code.",
        )
    return directory
