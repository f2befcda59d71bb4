"""Tests of how the shipped models handle blank frames, title cards and mismatched captions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import memorability
from memorability_core.files.captions import read_captions
from memorability_core.results import TARGETS
from memorability_worker.media.sampling import View
from memorability_worker.media.transforms.blank_frames import is_blank_frame
from tests.conftest import REPOSITORY_ROOT
from tests.support.media import create_random_texture, sample_file, write_static_clip, write_video
from tests.support.overlays import create_logo_card, create_title_card
from tests.support.processes import run_cli
from tests.support.synthetic_datasets import create_recipe, create_synthetic_dataset

BLACK_FRAME = np.zeros((360, 640, 3), np.uint8)


def get_warning_codes(result):
    return [warning.code for warning in result.warnings]


@pytest.fixture(scope="module")
def dog_frame(sample_data_directory):
    return sample_file(sample_data_directory / "clips" / "sam2_01_dog.mp4", [1], View("fit", 640)).frames[0][
        0
    ]


@given(st.tuples(*[st.integers(0, 255)] * 3), st.integers(0, 222))
def test_noisy_uniform_frame_is_blank_unless_one_pixel_has_high_contrast(color, pixel_index):
    frame = np.clip(np.random.default_rng(0).normal(color, 2, (224, 224, 3)), 0, 255).astype(np.uint8)
    assert is_blank_frame(frame)
    frame[pixel_index, pixel_index] += 128
    assert not is_blank_frame(frame)


def test_blank_video_has_no_overall_timeline_or_heatmap_score(score_paths, tmp_path):
    path = write_video(tmp_path / "a.mp4", [BLACK_FRAME[:64, :64] + 200] * 30, 10)
    (result,) = score_paths([path], ["a grey wall"], timeline=True, heatmap_seconds=1)
    assert (get_warning_codes(result), result.detail, result.unfamiliar) == (["blank_video"], {}, True)
    assert {
        getattr(record, target) for record in (result, result.heatmap, *result.timeline) for target in TARGETS
    } == {None}
    assert result.sampled_seconds == [0.5, 1.5, 2.5]


def test_blank_video_does_not_prevent_export_of_other_results(tmp_path):
    paths = write_video(tmp_path / "black.mp4", [BLACK_FRAME] * 2), write_static_clip(tmp_path / "a.mp4")
    csv_path, run_file_path = tmp_path / "a.csv", tmp_path / "me19mem_team_shortterm_run1.csv"
    process = run_cli("score", *paths, "--timeline", "--out", csv_path, "--out", run_file_path)
    assert process.returncode == 0 and "s, blank" in process.stdout and "blank_video" in process.stderr
    assert "black.mp4,,,,,,,,,blank_video" in csv_path.read_text()
    assert [line.split(",")[0] for line in run_file_path.read_text().splitlines()] == ["a.mp4"]


@pytest.mark.parametrize("model", ["default", "fast"])
@pytest.mark.parametrize(
    "leading_blank_count,visible_count,trailing_blank_count",
    [(12, 24, 0), (11, 2, 19)],
    ids=["leading blank frames", "visible between samples"],
)
def test_blank_frames_are_excluded_from_mean_score(
    dog_frame, score_paths, tmp_path, model, leading_blank_count, visible_count, trailing_blank_count
):
    frames = (
        [BLACK_FRAME] * leading_blank_count
        + [dog_frame] * visible_count
        + [BLACK_FRAME] * trailing_blank_count
    )
    (baseline_result,) = score_paths([write_video(tmp_path / "alone.mp4", [dog_frame] * 4, 4)], model=model)
    for has_timeline in (False, True):
        path = write_video(tmp_path / f"{has_timeline}.mp4", frames + [BLACK_FRAME] * has_timeline, 4)
        (result,) = score_paths([path], model=model, timeline=has_timeline)
        assert (
            result.short_term == pytest.approx(baseline_result.short_term, abs=0.01) and not result.warnings
        )
        assert any(
            leading_blank_count <= 4 * seconds < leading_blank_count + visible_count
            for seconds in result.sampled_seconds
        )


def test_black_windows_have_no_score_and_title_cards_are_out_of_distribution(
    dog_frame, score_paths, tmp_path
):
    shot_frames = [create_title_card(1), dog_frame, BLACK_FRAME, create_logo_card(2)]
    path = write_video(tmp_path / "a.mp4", [frame for frame in shot_frames for _ in range(12)], 4)
    assert [
        (window.short_term is None, window.long_term is None, window.unfamiliar)
        for window in score_paths([path], timeline=True)[0].timeline
    ] == [
        (False, False, True),
        (False, False, False),
        (True, True, True),
        (False, False, True),
    ]


def test_title_or_logo_card_has_score_but_no_percentile(score_paths, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(8)]
    for index, path in enumerate(paths):
        Image.fromarray((create_logo_card if index % 2 else create_title_card)(100 + index)).save(path)
    for result in score_paths(paths):
        assert result.unfamiliar and result.short_term and result.sampled_seconds == [0]
        assert {(detail.percentile, detail.reference) for detail in result.detail.values()} == {(None, None)}


def test_mismatched_caption_is_flagged_and_does_not_affect_score(results_by_clip_path, score_paths):
    captions = read_captions(REPOSITORY_ROOT / "benchmarks" / "clip_captions.tsv")
    mismatched_captions = np.roll([captions[path.name][0] for path in results_by_clip_path], 7).tolist()
    flagged_pairs = [
        (result, video_only_result)
        for result, video_only_result in zip(
            score_paths(list(results_by_clip_path), mismatched_captions),
            results_by_clip_path.values(),
            strict=True,
        )
        if get_warning_codes(result) == ["caption_mismatch"]
    ]
    assert len(flagged_pairs) >= len(results_by_clip_path) - 1
    assert all(
        result.model_copy(update={"warnings": []}) == video_only_result
        for result, video_only_result in flagged_pairs
    )


def test_captions_are_matched_independently_and_in_any_language(sample_data_directory, score_paths):
    matching_caption = "Une femme joue avec un chien sur un chemin pavé"
    two_caption_result, single_caption_result = score_paths(
        [sample_data_directory / "clips" / "sam2_01_dog.mp4"] * 2,
        [f"A volcano erupts at night\n{matching_caption}", matching_caption],
    )
    assert (
        get_warning_codes(two_caption_result),
        get_warning_codes(single_caption_result),
        two_caption_result.detail,
    ) == (
        ["caption_mismatch"],
        [],
        single_caption_result.detail,
    )
    assert "captions" in [head.name for head in single_caption_result.detail["short_term"].heads]


def test_training_excludes_blank_video(tmp_path):
    dataset_directory = create_synthetic_dataset(tmp_path / "data", 10, with_captions=False)
    Image.fromarray(create_random_texture(0) * 0).save(dataset_directory / "clip1.png")
    assert memorability.train(create_recipe("siglip2"), dataset_directory, tmp_path / "out").left_out == [
        "clip1.png: blank_video"
    ]
