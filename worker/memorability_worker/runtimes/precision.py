"""Selection of the fastest precision whose output agrees with fp32 on this machine."""

import logging
import time
from collections.abc import Callable, Sequence

import numpy as np

from memorability_core.array_type import Array
from memorability_core.versioning import VersionedRecord

log = logging.getLogger(__name__)

FULL_PRECISION = "fp32"
MIN_COSINE_SIMILARITY = 0.999
# A candidate must take less than this fraction of the best time, so that timing noise does not decide near
# ties.
_MAX_TIME_RATIO = 0.9
_TIMING_RUN_COUNT = 3
ForwardFunction = Callable[[Array], list[Array]]


class PrecisionChoice(VersionedRecord, frozen=True):
    """The selected precision, and the minimum cosine similarity of its output with the fp32 output."""

    precision: str = FULL_PRECISION
    cosine: float = 1.0


def compute_min_cosine_similarity(outputs: list[Array], reference_outputs: list[Array]) -> float:
    """Return the minimum cosine similarity between corresponding rows of `outputs` and `reference_outputs`.

    Return NaN if any value is not finite.
    """
    similarities = [
        (a * b).sum(1) / np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-30)
        for a, b in zip(outputs, reference_outputs, strict=True)
    ]
    return float(np.min(np.concatenate(similarities)))


def are_outputs_finite(outputs: list[Array]) -> bool:
    return all(np.isfinite(output).all() for output in outputs)


def _measure_forward_seconds(forward: ForwardFunction, batch: Array) -> float:
    start_time = time.perf_counter()
    forward(batch)
    return time.perf_counter() - start_time


def choose_precision(
    compile_model: Callable[[str], ForwardFunction], reduced_precisions: Sequence[str], probe_batch: Array
) -> PrecisionChoice:
    """Return the fastest of fp32 and `reduced_precisions` whose output on `probe_batch` agrees with fp32.

    `compile_model` returns the network compiled in a given precision. A precision that raises `RuntimeError`
    is skipped.
    """
    precision_choice, best_model = PrecisionChoice(), compile_model(FULL_PRECISION)
    reference_outputs = best_model(probe_batch)
    for precision in reduced_precisions:
        try:
            candidate_model = compile_model(precision)
            cosine = compute_min_cosine_similarity(candidate_model(probe_batch), reference_outputs)
        except RuntimeError as error:
            log.info("This network does not run in %s: %s", precision, error)
            continue
        if cosine >= MIN_COSINE_SIMILARITY:
            # Interleave the runs, so that transient load affects both models equally.
            durations = [
                [_measure_forward_seconds(model, probe_batch[:1]) for model in (candidate_model, best_model)]
                for _ in range(_TIMING_RUN_COUNT)
            ]
            candidate_seconds, best_seconds = np.min(durations, axis=0)
            if candidate_seconds < _MAX_TIME_RATIO * best_seconds:
                precision_choice = PrecisionChoice(precision=precision, cosine=cosine)
                best_model = candidate_model
    return precision_choice
