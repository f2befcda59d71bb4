"""Tests of precision selection, and of the selected precision's effect on features and scores."""

import numpy as np
import pytest

from memorability.local.session import Session
from memorability_core.bundles import BundleFiles
from memorability_core.features import MAIN_PART, Features
from memorability_core.files.inputs import LocalInput
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_worker.extractors.cache import ExtractorCache
from memorability_worker.local import LocalWorker
from memorability_worker.runtimes import openvino_runner, precision
from memorability_worker.runtimes.precision import (
    PrecisionChoice,
    choose_precision,
    compute_min_cosine_similarity,
)
from tests.support.media import sample_file
from tests.support.processes import parse_json_lines, run_cli, unpack_test_bundle
from tests.support.synthetic_datasets import create_synthetic_dataset

PROBE_BATCH = np.random.default_rng(0).normal(size=(3, 64))


@pytest.mark.parametrize(
    ("errors_and_seconds", "expected_precision"),
    [
        ({"bf16": (0.01, 0.6)}, "bf16"),
        ({"bf16": (0.2, 0.3)}, "fp32"),
        ({"bf16": (np.nan, 0.3), "fp16": (0.001, 0.7)}, "fp16"),
        ({"bf16": (0.01, 0.6), "fp16": (0.001, 0.58)}, "bf16"),
        ({"bf16": (0.01, 0.6), "fp16": (0.001, 0.4)}, "fp16"),
        ({"bf16": (0.01, 0.95)}, "fp32"),
        ({"bf16": None}, "fp32"),
    ],
)
def test_fastest_precision_within_tolerance_is_selected(monkeypatch, errors_and_seconds, expected_precision):
    def compile_network(name):
        if not (error_and_seconds := (errors_and_seconds | {"fp32": (0, 1)})[name]):
            raise RuntimeError("No kernel.")

        def forward(batch):
            return [batch + error_and_seconds[0] * batch[:, ::-1]]

        forward.seconds = error_and_seconds[1]
        return forward

    monkeypatch.setattr(precision, "_measure_forward_seconds", lambda forward, batch: forward.seconds)
    assert (
        choose_precision(compile_network, list(errors_and_seconds), PROBE_BATCH).precision
        == expected_precision
    )


@pytest.fixture
def create_text_extractor(tmp_path, monkeypatch):
    """Return a factory of unloaded `siglip_text` extractors that treat the CPU as supporting bf16.

    A CPU without bf16 support computes in fp32, whichever precision is requested.
    """
    monkeypatch.setattr(openvino_runner, "list_reduced_precisions", lambda: ["bf16"])
    return lambda **settings: ExtractorCache(
        Settings(cache_dir=tmp_path, device="cpu", **settings)
    ).get_by_name("siglip_text")


def test_precision_selection_runs_once_per_processor_model(create_text_extractor, monkeypatch):
    monkeypatch.setattr(precision, "MIN_COSINE_SIMILARITY", 0.9)
    choices, durations = [], iter([1, 2] * 3 + [2, 1] * 3)
    monkeypatch.setattr(precision, "_measure_forward_seconds", lambda forward, batch: next(durations))
    monkeypatch.setattr(
        openvino_runner,
        "choose_precision",
        lambda *args: choices.append(choose_precision(*args)) or choices[-1],
    )
    assert create_text_extractor(precision="fp32").warm_up_network() == "OpenVINO fp32" and not choices
    assert (
        create_text_extractor().warm_up_network()
        == create_text_extractor().warm_up_network()
        != "OpenVINO fp32"
    )
    assert [choice.precision for choice in choices] == ["bf16"]
    monkeypatch.setattr(openvino_runner, "get_cpu_name", lambda: "Another")
    assert create_text_extractor().warm_up_network() == "OpenVINO fp32" and len(choices) == 2


def test_overflowing_batch_is_recomputed_in_fp32(create_text_extractor, monkeypatch):
    monkeypatch.setattr(openvino_runner, "choose_precision", lambda *args: PrecisionChoice(precision="bf16"))
    runner = (extractor := create_text_extractor()).load_network().runner
    runner._compiled_model = lambda batch: [np.full((len(batch), 768), np.inf)]
    assert np.isfinite(extractor(["a dog"])[MAIN_PART]).all() and runner.description == "OpenVINO fp32"


def test_selected_precision_matches_fp32_on_real_clips(results_by_clip_path, session, tmp_path):
    paths, bundle = list(results_by_clip_path)[::5], load_bundle(BundleFiles.from_name_or_path("default"))
    with LocalWorker(Settings(precision="fp32", data_dir=tmp_path)) as worker:
        fp32_session = Session(worker)
        scores = [fp32_session.score_input(LocalInput(path.name, path), bundle).short_term for path in paths]
        assert scores == pytest.approx([results_by_clip_path[path].short_term for path in paths], abs=0.005)
        auto_extractor, fp32_extractor = (
            source_session.worker.pipeline.extractors.get_by_name("siglip2")
            for source_session in (session, fp32_session)
        )
        frames = np.concatenate(
            [sample_file(path, [1], auto_extractor.sampling.view).frames[0] for path in paths]
        )
        assert (
            compute_min_cosine_similarity(
                [*auto_extractor(frames).values()], [*fp32_extractor(frames).values()]
            )
            >= 0.999
        )


def rewrite_features_as_bf16(data_directory):
    """Mark the features stored in `data_directory` as bf16, and alter their values so that reuse is
    detectable.
    """
    for path in data_directory.glob("features/*/*.safetensors"):
        features = Features.from_bytes(path.read_bytes())
        parts = {name: np.roll(rows, 1, -1) for name, rows in features.parts.items()}
        description = features.description.model_copy(update={"precision": "bf16"})
        path.write_bytes(Features(parts, description).to_bytes())


def test_feature_metadata_records_lowest_precision_used(create_text_extractor, monkeypatch, tmp_path):
    monkeypatch.setattr(openvino_runner, "choose_precision", lambda *args: PrecisionChoice(precision="bf16"))
    for setting, expected in (("auto", "bf16"), ("fp32", "fp32")):
        with LocalWorker(
            Settings(cache_dir=tmp_path, data_dir=tmp_path, device="cpu", precision=setting)
        ) as worker:
            spec = worker.pipeline.extractors.get_by_name("siglip_text").spec
            (extraction,) = worker.extract_inputs([LocalInput("a", caption="a dog")], [spec])
        assert extraction.features["siglip_text"].description.precision == expected


def test_fp32_does_not_reuse_lower_precision_features_or_results(cluster, tmp_path):
    clip_path = create_synthetic_dataset(tmp_path / "set", 1) / "clip0.mp4"
    cluster.settings["model"] = unpack_test_bundle(tmp_path)

    def score_with_command(setting):
        return parse_json_lines(
            run_cli("score", clip_path, "--json", **cluster.settings, precision=setting).stdout
        )[0]

    def score_with_service(setting):
        process = cluster.start_role("serve", precision=setting)
        result = cluster.run_job(clip_path)["result"]
        cluster.stop_process(process)
        return result

    expected = score_with_command("fp32")
    for score_clip in (score_with_command, score_with_service):
        rewrite_features_as_bf16(cluster.data_directory)
        assert score_clip("auto")["short_term"] != expected["short_term"]
        assert score_clip("fp32") == expected
