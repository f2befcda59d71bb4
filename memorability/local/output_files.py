"""Validation and writing of the commands' output files.

The file name selects the format. An output never overwrites an input or a source media file.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from memorability_core.errors import create_invalid_request_error, format_name_list
from memorability_core.export import format_run_file_video_name, to_csv, to_json, to_json_lines, to_run_file
from memorability_core.files.feature_file import is_exported_feature_file
from memorability_core.files.name_matching import is_media_path
from memorability_core.files.outputs import is_stream, write_output
from memorability_core.highlights import HIGHLIGHT_DISCLAIMER
from memorability_core.progress_bar import stderr
from memorability_core.results import TARGETS, Failure, Result

_RUN_FILE_PATTERN = re.compile(r"me\d\dmem_.+_(short|long)term_run\d+(-required)?\.csv")
_SERIALIZERS_BY_SUFFIX: dict[str, Callable[[Sequence[Result | Failure]], str]] = {
    ".csv": to_csv,
    ".tsv": partial(to_csv, separator="\t"),
    ".jsonl": to_json_lines,
    ".ndjson": to_json_lines,
    ".json": to_json,
    ".txt": to_csv,
}
SCORE_SUFFIXES = tuple(_SERIALIZERS_BY_SUFFIX)
REPORT_SUFFIXES = (".html", ".htm")
ARRAY_SUFFIXES = (".npz",)
TABLE_SUFFIXES = (".csv", ".txt")


def validate_output_path(path: Path, suffixes: Sequence[str], input_paths: Iterable[Path | None]) -> None:
    """Raise `MemorabilityError` unless `path` is writable, ends in one of `suffixes` and is safe to replace.

    A name without a suffix implies no format and is accepted. Call this before any long computation.
    """
    if path.suffix.lower() not in ("", *suffixes):
        raise create_invalid_request_error(
            f"Invalid output path {path}: the name must end in {' or '.join(suffixes)}."
        )
    _validate_destination(path, input_paths)
    if path.is_file() and _has_unrelated_content(path, suffixes):
        raise create_invalid_request_error(
            f"The output path {path} contains a video, an image or other data. Choose another path."
        )


def validate_highlight_path(path: Path, video_path: Path) -> None:
    """Raise `MemorabilityError` unless a highlight of `video_path` may be written to `path`.

    A non-empty file is replaced only if its `HIGHLIGHT_DISCLAIMER` marks it as an earlier highlight, which
    protects source videos and edit lists.
    """
    _validate_destination(path, [video_path])
    if path.is_file():
        with path.open("rb") as file:
            if (leading_bytes := file.read(1 << 21)) and HIGHLIGHT_DISCLAIMER.encode() not in leading_bytes:
                raise create_invalid_request_error(
                    f"The output path {path} exists and is not an earlier highlight. Choose another path."
                )


def _validate_destination(path: Path, input_paths: Iterable[Path | None]) -> None:
    """Create the parent directory of `path`, and raise if `path` is in `input_paths` or not writable."""
    if path.is_file() and any(
        input_path and input_path.exists() and input_path.samefile(path) for input_path in input_paths
    ):
        raise create_invalid_request_error(
            f"The output path {path} is one of the inputs. Choose another path."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Atomic replacement creates a temporary file in the same directory, which must also be writable.
    required_paths = [path] * path.exists() + [path.resolve().parent] * (not is_stream(path))
    if path.is_dir() or not all(os.access(required_path, os.W_OK) for required_path in required_paths):
        raise create_invalid_request_error(
            f"The output path {path} is not a writable file. Choose another path."
        )


def validate_output_paths(
    input_paths: Sequence[Path | None],
    score_paths: Sequence[Path],
    report_path: Path | None = None,
    timelines_path: Path | None = None,
) -> None:
    """Validate every output path, and raise if two different kinds of output have the same path."""
    outputs = [
        *((path, SCORE_SUFFIXES, "scores") for path in score_paths),
        (report_path, REPORT_SUFFIXES, "report"),
        (timelines_path, TABLE_SUFFIXES, "timelines"),
    ]
    kinds_by_path: dict[Path, str] = {}
    for path, suffixes, output_kind in outputs:
        if path:
            validate_output_path(path, suffixes, input_paths)
            if (existing_kind := kinds_by_path.setdefault(path.resolve(), output_kind)) != output_kind:
                raise create_invalid_request_error(
                    f"The output path {path} is used for both the {existing_kind} and the {output_kind}."
                )


def _has_unrelated_content(path: Path, suffixes: Sequence[str]) -> bool:
    """Return whether `path` contains media or other data that an output with `suffixes` must not replace.

    The content is inspected because a media file may have any name.
    """
    with path.open("rb") as file:
        leading_bytes = file.read(1 << 16)
    if suffixes == ARRAY_SUFFIXES:
        return bool(leading_bytes) and not is_exported_feature_file(path)
    return b"\0" in leading_bytes or leading_bytes.startswith(b"YUV4MPEG") or is_media_path(path.resolve())


def validate_run_file_names(output_paths: Iterable[Path], video_names: Iterable[str]) -> None:
    """Raise if any of `output_paths` is a MediaEval run file and `video_names` have duplicate base names."""
    if not any(_RUN_FILE_PATTERN.fullmatch(path.name) for path in output_paths):
        return
    name_counts = Counter(map(format_run_file_video_name, video_names))
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise create_invalid_request_error(
            "Run files omit directories, which makes these names duplicates: "
            f"{format_name_list(duplicate_names)}."
        )


def write_scores(path: Path, outcomes: Sequence[Result | Failure]) -> None:
    """Write `outcomes` to `path`, as a MediaEval run file or in the format of its suffix (CSV if none)."""
    if match := _RUN_FILE_PATTERN.fullmatch(path.name):
        target = TARGETS[match[1] == "long"]
        # A blank video has no score for either target, and is omitted like a failed one.
        if any(
            isinstance(outcome, Result) and outcome.detail and target not in outcome.detail
            for outcome in outcomes
        ):
            raise create_invalid_request_error(
                f"The model has no {target} score, which the run file {path.name} requires."
            )
        text = to_run_file(outcomes, target)
    else:
        text = _SERIALIZERS_BY_SUFFIX[path.suffix.lower() or ".csv"](outcomes)
    write_text(path, text)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, and print the path to stderr."""
    write_output(path, text.encode())
    stderr.print(f"Wrote {path}")
