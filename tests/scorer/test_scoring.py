"""Tests of scoring real videos with the shipped models."""

import csv
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.stats import spearmanr

import memorability
from memorability_core.files.captions import read_captions
from memorability_core.results import TARGETS, Failure
from memorability_worker.media.processes.pool import DecoderPool
from tests.conftest import REPOSITORY_ROOT, TIMEOUT_SECONDS
from tests.support.media import decode_all_frames, write_audio, write_static_clip, write_video
from tests.support.processes import parse_json_lines, run_cli, to_environment_variables


def get_scores(results, target="short_term"):
    return np.array([getattr(result, target) for result in results])


def test_every_format_is_scored_except_audio_only_file(sample_data_directory, score_paths):
    outcomes = score_paths(sorted((sample_data_directory / "formats").iterdir()), model="fast")
    error_codes = {outcome.video: outcome.error.code for outcome in outcomes if isinstance(outcome, Failure)}
    assert error_codes == {"media3_sample_audio_only.mp4": "no_video_stream"}
    results = [outcome for outcome in outcomes if not isinstance(outcome, Failure)]
    assert [result.video for result in results if result.short_term is None] == [
        "media3_long_1080p_videoonly_lowbitrate.mp4",
        "media3_silent-black-10s.mp4",
        "moviepy_no_duration.webm",
    ]
    assert all(0 < result.long_term < result.short_term < 1 for result in results if result.detail)
    assert not [
        result.video
        for result in results
        if any(warning.code == "partial_video" for warning in result.warnings)
    ]


def test_result_detail_has_interval_percentile_and_head_weights_consistent_with_score(results_by_clip_path):
    for result in results_by_clip_path.values():
        assert not result.unfamiliar, result.video
        for target in TARGETS:
            detail, fused_score = result.detail[target], getattr(result, target)
            assert (
                detail.interval[0] < fused_score < detail.interval[1]
                and 0 <= detail.percentile <= 100
                and detail.reference
            )
            assert sum(head.weight for head in detail.heads) == pytest.approx(1, abs=1e-4)
            assert sum(head.weight * head.score for head in detail.heads) == pytest.approx(
                fused_score, abs=1e-4
            )


def test_people_and_close_up_action_score_higher_than_scenery(results_by_clip_path):
    def get_scores_by_name(*substrings):
        return get_scores(
            [
                result
                for result in results_by_clip_path.values()
                if any(substring in result.video for substring in substrings)
            ]
        )

    assert (
        get_scores_by_name("sam2", "intel_book", "impact-").min()
        > get_scores_by_name("perception", "gopro", "stream-of").max()
    )


def test_score_is_stable_across_encodings_of_same_video(
    sample_data_directory, results_by_clip_path, score_paths, tmp_path
):
    frames = decode_all_frames(sample_data_directory / "clips" / "sam2_01_dog.mp4", 360)[0][:90]
    anamorphic_frames = [np.asarray(Image.fromarray(frame).resize((480, 360))) for frame in frames]
    frame_indices = [index for index in range(90) if index % 3 == 0 or index > 60]
    paths = [
        write_video(tmp_path / "plain.mp4", frames, 30),
        write_video(
            tmp_path / "turned.mp4",
            [np.rot90(frame) for frame in frames],
            30,
            prepare=lambda stream: stream.set_display_rotation(-90),
        ),
        write_video(tmp_path / "anamorphic.mp4", anamorphic_frames, 30, options={"x264-params": "sar=4/3"}),
        write_video(tmp_path / "full.mp4", frames, 30, tags={"color_range": 2, "colorspace": 1}),
        write_video(
            tmp_path / "variable.mkv",
            [frames[index] for index in frame_indices],
            30,
            times=np.divide(frame_indices, 30),
        ),
        write_video(tmp_path / "live.mkv", frames, 30, muxer={"live": "1"}),
        write_video(tmp_path / "late.ts", frames, 30, times=50 + np.arange(90) / 30),
    ]
    results = score_paths(paths)
    for target in TARGETS:
        assert (
            np.abs(get_scores(results, target) - get_scores(results, target)[0]).max()
            < get_scores(results_by_clip_path.values(), target).std() / 5
        )


def test_matching_caption_changes_short_term_scores_without_shifting_mean(results_by_clip_path, score_paths):
    captions = read_captions(REPOSITORY_ROOT / "benchmarks" / "clip_captions.tsv")
    captioned_results = score_paths(
        list(results_by_clip_path), [captions[path.name][0] for path in results_by_clip_path]
    )
    assert all(
        "caption rnn" in [head.name for head in result.detail["short_term"].heads]
        for result in captioned_results
    )
    score_differences = get_scores(captioned_results) - get_scores(results_by_clip_path.values())
    assert (
        score_differences.all()
        and abs(score_differences.mean()) < get_scores(results_by_clip_path.values()).std() / 4
    )
    assert (
        get_scores(captioned_results, "long_term") == get_scores(results_by_clip_path.values(), "long_term")
    ).all()


def test_captioned_and_caption_only_results_have_comparison_margin(results_by_clip_path, score_paths):
    captions = read_captions(REPOSITORY_ROOT / "benchmarks" / "clip_captions.tsv")
    caption_texts = [captions[path.name][0] for path in results_by_clip_path]
    for video_only_result, captioned_result in zip(
        results_by_clip_path.values(), score_paths(list(results_by_clip_path), caption_texts), strict=True
    ):
        assert all(
            0.5 < captioned_result.detail[target].margin / video_only_result.detail[target].margin < 2
            for target in TARGETS
        )
    for result in score_paths([None] * len(caption_texts), caption_texts):
        assert result.detail["short_term"].margin
        assert (result.detail["long_term"].margin, result.detail["long_term"].percentile) == (None, None)


def test_fast_model_ranking_correlates_with_default_model(results_by_clip_path, score_paths):
    assert (
        spearmanr(
            get_scores(results_by_clip_path.values()),
            get_scores(score_paths(list(results_by_clip_path), model="fast")),
        )[0]
        > 0.8
    )


def test_out_of_distribution_inputs_get_unfamiliar_input_warning(score_paths, tmp_path):
    color_bars = (
        np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0], [0, 0, 1]], np.uint8)
        * 191
    )
    slide = Image.new("RGB", (960, 540), "white")
    ImageDraw.Draw(slide).text((60, 40), "Quarterly results", "navy", font_size=56)
    ImageDraw.Draw(slide).text(
        (80, 170), "- Revenue grew\n- Costs fell\n- Next steps", "black", font_size=36, spacing=30
    )
    images = {
        "bars": color_bars.repeat(90, 0)[None].repeat(360, 0),
        "noise": np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8),
        "slide": np.asarray(slide),
    }
    results = score_paths(
        [write_video(tmp_path / f"{name}.mp4", [image] * 5) for name, image in images.items()]
    )
    results += score_paths([None], ["zxqv blorp fnargle wibble"])
    assert [(result.unfamiliar, [warning.code for warning in result.warnings]) for result in results] == [
        (True, ["unfamiliar_input"])
    ] * 4


def test_rescoring_uses_cached_features_without_decoding(score_paths, tmp_path, monkeypatch):
    first_results = score_paths([write_static_clip(tmp_path / "a.mp4")])
    monkeypatch.setattr(DecoderPool, "call_function", lambda *arguments: pytest.fail("decoded again"))
    assert score_paths([tmp_path / "a.mp4"]) == first_results


@pytest.mark.main_path
def test_score_function_returns_result_and_raises_for_missing_file(tmp_path, score_paths):
    clip_path = write_static_clip(tmp_path / "a.mp4")
    assert memorability.score(str(clip_path)).short_term == score_paths([clip_path])[0].short_term
    with pytest.raises(memorability.MemorabilityError) as exception_info:
        memorability.score(tmp_path / "absent.mp4")
    assert exception_info.value.code == "unreadable_file"


@pytest.mark.main_path
def test_invalid_files_fail_individually_and_results_have_unique_relative_names(tmp_path):
    (tmp_path / "set" / "deep").mkdir(parents=True)
    shutil.copy(write_static_clip(tmp_path / "a.mp4"), tmp_path / "set" / "a.mp4")
    shutil.copy(tmp_path / "a.mp4", tmp_path / "set" / "deep" / "=b.MP4")
    (tmp_path / "set" / "empty.mov").touch()
    (tmp_path / "set" / "notes.txt").write_text("not a video, and not asked for")
    (tmp_path / "big.mp4").write_bytes(bytes(200_000))
    write_audio(tmp_path / "song.m4a")
    arguments = ["a.mp4", "set", "big.mp4", "song.m4a", "gone.mp4", "--json", "--out", "out.csv"]
    process = run_cli("score", *arguments, "--max-upload-bytes", 100_000, cwd=tmp_path)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert [
        (line["video"], line.get("error", {}).get("code")) for line in parse_json_lines(process.stdout)
    ] == [
        ("a.mp4", None),
        ("set/a.mp4", None),
        ("deep/=b.MP4", None),
        ("empty.mov", "empty_file"),
        ("big.mp4", "too_large"),
        ("song.m4a", "no_video_stream"),
        ("gone.mp4", "unreadable_file"),
    ]
    assert len(list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))) == 7


def test_caption_only_scoring_prints_table(tmp_path):
    (tmp_path / "c.tsv").write_text("[b]one\ta-woman-laughs-at-a-puppy\ntwo\ta distant forest under clouds\n")
    process = run_cli("score", "--captions", tmp_path / "c.tsv")
    (first_name, first_score), (second_name, second_score) = (
        line.split()[:2] for line in process.stdout.splitlines()[1:]
    )
    assert (process.returncode, first_name, second_name) == (0, "[b]one", "two") and float(
        first_score
    ) > float(second_score)


def test_doctor_reports_failed_check_and_relevant_setting(tmp_path):
    process = run_cli("doctor", "--json", redis_url=f"unix://{tmp_path}/absent.sock")
    failed_checks = [line for line in parse_json_lines(process.stdout) if not line["ok"]]
    assert process.returncode == 1 and [line["check"] for line in failed_checks] == ["redis"]
    assert "MEMORABILITY_REDIS_URL" in failed_checks[0]["detail"]


def test_doctor_runs_each_network_and_reports_its_runtime(session, tmp_path):
    published_directory = session.worker.pipeline.extractors.get_by_name("siglip2").weights.fetch_files()
    process = run_cli("doctor", "--json", device="cpu", precision="fp32", model="default")
    details = {line["check"]: line["detail"] for line in parse_json_lines(process.stdout)}
    assert details["model default"] == "siglip2_text ran in OpenVINO fp32; siglip2 ran in OpenVINO fp32"
    # The weights pass checksum verification, but the config describes a network that cannot be built.
    shutil.copytree(
        published_directory, weights_directory := tmp_path / "weights" / "siglip2", copy_function=os.symlink
    )
    (weights_directory / "config.json").unlink()
    (weights_directory / "config.json").write_text('{"vision_config": {"num_hidden_layers": 13}}')
    process = run_cli("doctor", "--json", device="cpu", model="default", cache_dir=tmp_path)
    (model_check,) = (line for line in parse_json_lines(process.stdout) if line["check"] == "model default")
    assert not model_check["ok"] and "layers.12" in model_check["detail"]


@pytest.mark.main_path
def test_cpu_scoring_imports_neither_torch_nor_transformers(tmp_path):
    script = (
        "import sys, memorability; memorability.score(sys.argv[1], 'a dog', timeline=True); "
        "print({'torch', 'transformers', 'scipy'} & sys.modules.keys())"
    )
    environment = os.environ | to_environment_variables({"device": "cpu", "data_dir": tmp_path})
    command = [sys.executable, "-c", script, write_static_clip(tmp_path / "a.mp4")]
    assert subprocess.check_output(command, env=environment, text=True, timeout=TIMEOUT_SECONDS) == "set()\n"


@pytest.mark.main_path
def test_cli_api_and_scorer_do_not_import_torch_sklearn_scipy_or_av():
    imports = "import sys, memorability.cli, memorability_api.app, memorability_scorer.service"
    script = f"{imports}; print({{'torch', 'sklearn', 'scipy', 'av'}} & sys.modules.keys())"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT_SECONDS)
        == "set()\n"
    )
