"""Tests of the timeline and the heat map."""

import numpy as np
import pytest
from PIL import Image

from memorability_worker.explanations import HEATMAP_GRID_SIZE, HEATMAP_VIEW, occlude_cells
from tests.support.media import decode_all_frames, sample_file, write_static_clip, write_video


def test_each_half_of_concatenated_video_scores_close_to_its_source_clip(
    sample_data_directory, score_paths, tmp_path
):
    halves = [
        decode_all_frames(sample_data_directory / "clips" / name, 180)[0][:120]
        for name in ("perception_v1.m4v", "sam2_02_cups.mp4")
    ]
    clip_results = score_paths(
        [write_video(tmp_path / f"{index}.mp4", frames, 24) for index, frames in enumerate(halves)]
    )
    (concatenated_result,) = score_paths(
        [write_video(tmp_path / "both.mp4", halves[0] + halves[1], 24)], timeline=True
    )
    assert [window.end_seconds for window in concatenated_result.timeline] == [2.5, 5, 7.5, 10]
    assert all(window.thumbnail.startswith("data:image/jpeg") for window in concatenated_result.timeline)
    window_scores = np.array([window.short_term for window in concatenated_result.timeline])
    score_difference = clip_results[1].short_term - clip_results[0].short_term
    assert (
        np.abs(window_scores.reshape(2, 2).mean(1) - [result.short_term for result in clip_results]).max()
        < score_difference / 5
    )
    assert concatenated_result.short_term == score_paths([tmp_path / "both.mp4"])[0].short_term
    assert concatenated_result.short_term == pytest.approx(window_scores.mean(), abs=score_difference / 3)


def test_occluding_top_heatmap_cells_lowers_score_more_than_random_cells(
    results_by_clip_path, score_paths, tmp_path
):
    rng, score_differences = np.random.default_rng(0), []
    for path in list(results_by_clip_path)[3::5]:
        cell_values = np.ravel(score_paths([path], heatmap_seconds=0.3)[0].heatmap.short_term)
        frame = sample_file(path, [0.3], HEATMAP_VIEW).frames[0][0]
        cell_selections = [
            np.argsort(-cell_values)[:5],
            *(rng.choice(HEATMAP_GRID_SIZE**2, 5, replace=False) for _ in range(3)),
        ]
        for index, cells in enumerate(cell_selections):
            Image.fromarray(occlude_cells(frame, cells)).save(tmp_path / f"{index}.png")
        top_cells_score, *random_cells_scores = (
            result.short_term for result in score_paths([tmp_path / f"{index}.png" for index in range(4)])
        )
        score_differences.append(np.mean(random_cells_scores) - top_cells_score)
    assert np.mean(score_differences) > 0 and np.median(score_differences) > 0


def test_heatmap_timestamp_past_end_of_video_is_rejected(score_paths, tmp_path):
    assert (
        "lasts 1.0 s"
        in score_paths([write_static_clip(tmp_path / "a.mp4")], heatmap_seconds=9)[0].error.message
    )
