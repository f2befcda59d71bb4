"""In-process feature extraction into the feature store, with an optional export of one row per input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from memorability.local.output_files import ARRAY_SUFFIXES, validate_output_path
from memorability.local.session import get_shared_session
from memorability_core.array_type import Array
from memorability_core.bundles import AnyPath
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import is_backbone
from memorability_core.features import format_part_key
from memorability_core.files.feature_file import FeatureTable
from memorability_core.files.inputs import collect_inputs
from memorability_core.progress_bar import show_progress_bar, stderr
from memorability_core.results import Failure
from memorability_worker.extractors import list_extractor_names
from memorability_worker.local import LocalWorker


def parse_feature_names(features: str | Sequence[str]) -> list[str]:
    """Return the distinct, normalized names in `features`, a sequence or a comma-separated string.

    Extractor names are case-insensitive. Raise `MemorabilityError` if there is no name.
    """
    names_by_lowercase = {name.lower(): name for name in list_extractor_names()}
    requested_names = [
        name.strip() for name in (features.split(",") if isinstance(features, str) else features)
    ]
    if names := [
        name if is_backbone(name) else names_by_lowercase.get(name.lower(), name.lower())
        for name in requested_names
        if name
    ]:
        return list(dict.fromkeys(names))
    raise MemorabilityError(
        ErrorCode.INVALID_REQUEST,
        f"`features` is empty. Choose from: {', '.join(names_by_lowercase.values())}.",
    )


def run_extraction(
    worker: LocalWorker,
    paths: Sequence[Path],
    features: str | Sequence[str],
    captions_path: Path | None,
    output_path: Path | None,
    keep_rows: bool = True,
) -> FeatureTable:
    """Extract `features` for the inputs at `paths`, and return one mean feature row per input.

    With `captions_path`, each extractor's `_text` counterpart is added. The table is saved to `output_path`
    if that is set. If `keep_rows` is false, only the store is filled and the table has no rows.
    """
    inputs, names = collect_inputs(paths, captions_file=captions_path), parse_feature_names(features)
    unrequested_names = {*list_extractor_names()} - {*names} if captions_path else set()
    names += [f"{name}_text" for name in names if f"{name}_text" in unrequested_names]
    if output_path:
        validate_output_path(
            output_path, ARRAY_SUFFIXES, [captions_path, *(local_input.path for local_input in inputs)]
        )
    specs = [worker.pipeline.extractors.get_by_name(name).spec for name in names]
    rows: dict[str, dict[str, Array]] = {}
    failures = []
    with show_progress_bar("Extracting", len(inputs)) as update_progress:
        for local_input, outcome in zip(inputs, worker.extract_inputs(inputs, specs), strict=True):
            update_progress(1)
            if isinstance(outcome, Failure):
                failures.append(outcome)
            elif keep_rows:
                rows[local_input.name] = {
                    format_part_key(name, part): values.mean(0, np.float32)
                    for name, feature in outcome.features.items()
                    for part, values in feature.parts.items()
                }
    stderr.print(f"The store has the features of {len(inputs) - len(failures)} of {len(inputs)} inputs.")
    nan_rows = {key: np.full_like(values, np.nan) for row in rows.values() for key, values in row.items()}
    arrays = {
        key: np.stack([row.get(key, nan_row) for row in rows.values()]) for key, nan_row in nan_rows.items()
    }
    table = FeatureTable(list(rows), arrays, {spec.name: spec.version for spec in specs}, failures)
    if output_path:
        table.save(output_path)
    return table


def extract(
    paths: AnyPath | Sequence[AnyPath],
    features: str | Sequence[str],
    *,
    captions: AnyPath | None = None,
    out: AnyPath | None = None,
) -> FeatureTable:
    """Extract features in this process, reusing those already in the feature store.

    Parameters
    ----------
    paths : path-like or sequence of path-like
        Video files, image files and directories of them.
    features : str or sequence of str
        Extractor names or ``OWNER/MODEL`` backbone names, as a sequence or a comma-separated string.
    captions : path-like, optional
        File of ``name<TAB>caption`` lines, or a CSV file with a header. It adds the ``_text`` counterpart
        of each extractor that has one.
    out : path-like, optional
        An .npz file to which the table is also saved.

    Returns
    -------
    FeatureTable
        One row per input, averaged over its frames or captions. An input that fails has no row, is listed
        in `failures`, and does not abort the extraction.

    Raises
    ------
    MemorabilityError
        If there is no input, a feature name is unknown, or `out` cannot be written.

    Examples
    --------
    >>> import memorability
    >>> table = memorability.extract("my-data", ["siglip2"])
    >>> embeddings = dict(zip(table.names, table["siglip2"]))
    """
    input_paths = [paths] if isinstance(paths, str) or not isinstance(paths, Sequence) else paths
    captions_path, output_path = (None if path is None else Path(path) for path in (captions, out))
    return run_extraction(
        get_shared_session().worker,
        [Path(path) for path in input_paths],
        features,
        captions_path,
        output_path,
    )
