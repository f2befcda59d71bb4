"""Tests of video comparison through the CLI, the Python API and HTTP."""

import csv
import json
import re
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import memorability
from memorability.cli.editing import print_ranking
from memorability_core.bundles import MODELS_DIRECTORY
from memorability_core.comparison import (
    MAX_COMPARED_VIDEOS,
    compare_results,
    compute_win_probability,
    make_names_unique,
)
from memorability_core.errors import ErrorInfo, MemorabilityError
from memorability_core.results import Failure
from tests.support.processes import parse_error_response, run_cli
from tests.support.synthetic_results import create_result


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6), st.floats(0.001, 0.5))
def test_pair_probabilities_match_ranking_and_sum_to_one_when_reversed(scores, margin):
    results = [create_result(str(index), score, margin) for index, score in enumerate(scores)]
    comparison, reversed_comparison = compare_results(results), compare_results(results[::-1])
    ranking = comparison.ranking["short_term"]
    probabilities = {
        (pair.first, pair.second): pair.chance
        for pair in comparison.pairs + reversed_comparison.pairs
        if pair.target == "short_term"
    }
    assert len(comparison.pairs) == len(scores) * (len(scores) - 1) and len(ranking) == len(scores)
    for higher_ranked, lower_ranked in combinations(ranking, 2):
        assert probabilities[higher_ranked, lower_ranked] >= 0.5
        assert probabilities[higher_ranked, lower_ranked] + probabilities[
            lower_ranked, higher_ranked
        ] == pytest.approx(1, abs=2e-4)


@pytest.mark.parametrize(
    ("second_outcome", "expected_probability", "expected_call", "expected_text"),
    [
        (create_result("b", 0.7 - 1e-9), 0.75, "first", "a.mp4 is likely remembered better"),
        (create_result("b", 1.0), 0.1, "second", "b is likely remembered better"),
        (create_result("b", 0.7, margin=0.2), 0.634, "too_close", "Too close to call"),
        (create_result("b", 0.1, margin=None), None, "cannot_rank", "This model cannot rank this"),
        (create_result("b", 0.1, unfamiliar=True), None, "unfamiliar", "b is unlike"),
        (create_result("b", 0.1, model_id="2"), None, "different_models", "Not comparable"),
        (create_result("b", None), None, "no_score", "b is blank"),
        (Failure(video="b", error=ErrorInfo(code="x", message="")), None, "no_score", "b was not scored"),
    ],
)
def test_pair_has_expected_probability_call_and_explanation(
    second_outcome, expected_probability, expected_call, expected_text
):
    comparison = compare_results([create_result(), second_outcome])
    pair = comparison.pairs[0]
    assert (pair.chance, pair.call) == (
        expected_probability,
        expected_call,
    ) and expected_text in pair.headline + pair.reason
    assert bool(comparison.ranking["short_term"]) == (expected_probability is not None)
    assert comparison.pairs[1].chance is None and "close" not in comparison.pairs[1].headline


def test_printed_probability_is_capped_at_99_percent(capsys):
    print_ranking(compare_results([create_result("a", 0.95), create_result("b", 0.05)]), "short_term")
    assert re.findall(r"\d+%", capsys.readouterr().out) == ["99%", "99%"]


@given(st.lists(st.sampled_from(["a", "b", "a (2)", "a (3)", "a (2) (2)"])))
def test_duplicate_names_are_made_unique_and_first_occurrence_is_unchanged(names):
    unique_names = make_names_unique(names)
    assert len(set(unique_names)) == len(names) and all(
        unique_names[names.index(name)] == name for name in names
    )


def test_pair_probabilities_are_calibrated_on_held_out_images(sample_data_directory):
    def read_csv_rows(path):
        return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))

    labels = {
        row["video"]: float(row["short_term"])
        for row in read_csv_rows(sample_data_directory / "memcat" / "labels.csv")
    }
    held_out_rows = [
        row
        for row in read_csv_rows(MODELS_DIRECTORY / "default" / "predictions.csv")
        if row["set"] == "memcat"
    ]
    score_differences, label_differences = (
        np.subtract.outer(x, x)
        for x in np.array([[row["short_term"], labels[row["video"]]] for row in held_out_rows], float).T
    )
    margin = memorability.score(sample_data_directory / "clips" / "mdn_flower.mp4").get_margin("short_term")
    probabilities = np.vectorize(compute_win_probability)(score_differences, margin)
    for bin_start in (0.5, 0.6, 0.7, 0.8, 0.9):
        bin_mask = (bin_start < probabilities) & (probabilities <= bin_start + 0.1) & (label_differences != 0)
        assert (label_differences[bin_mask] > 0).mean() == pytest.approx(
            probabilities[bin_mask].mean(), abs=0.04
        )


def test_cli_python_and_http_return_same_comparison(reference_images, service, tmp_path):
    paths = [tmp_path / name for name in ("low.png", "high.png")]
    for path, image in zip(paths, reference_images[::-1], strict=True):
        Image.fromarray(image).save(path)
    local_comparison = memorability.compare(paths)
    assert local_comparison == memorability.compare(*map(str, paths))
    assert (
        local_comparison.ranking["short_term"] == ["high.png", "low.png"]
        and local_comparison.pairs[0].chance < 0.25
    )
    with memorability.Client(service.url) as client:
        http_comparison = client.compare([client.submit(path).id for path in paths])
    assert http_comparison.ranking == local_comparison.ranking
    assert http_comparison.pairs[0].chance == pytest.approx(local_comparison.pairs[0].chance, abs=0.005)

    (tmp_path / "bad.mp4").write_text("no")
    completed = run_cli("compare", tmp_path, "--json")
    pairs = json.loads(completed.stdout)["pairs"]
    assert (
        completed.returncode == 1 and [pair["chance"] is None for pair in pairs] == [True] * 4 + [False] * 2
    )
    assert pairs[4]["chance"] == pytest.approx(1 - local_comparison.pairs[0].chance, abs=2e-4)
    completed = run_cli("compare", tmp_path)
    assert (
        "high.png is likely remembered better" in completed.stdout
        and "Not ranked: bad.mp4" in completed.stdout
    )
    with pytest.raises(MemorabilityError, match=r"bad\.mp4: This is not a video"):
        memorability.compare(tmp_path)


def test_out_of_range_video_count_is_rejected_before_scoring(tmp_path):
    for video_count in (1, MAX_COMPARED_VIDEOS + 1):
        with pytest.raises(MemorabilityError, match=f"from 2 to {MAX_COMPARED_VIDEOS}"):
            memorability.compare([tmp_path / f"{index}.mp4" for index in range(video_count)])


def test_comparing_unfinished_jobs_is_rejected(start_api_without_worker):
    service = start_api_without_worker()
    body = {"jobs": [service.post_job(caption=caption).json()["id"] for caption in ("a dog", "a cat")]}
    assert parse_error_response(service.http.post("/v1/compare", json=body)) == (409, "not_finished")
    assert parse_error_response(service.http.post("/v1/compare", json=body | {"names": ["a"]})) == (
        400,
        "invalid_request",
    )
