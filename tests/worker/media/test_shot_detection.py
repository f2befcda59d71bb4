"""Tests of shot boundary detection, and of each window's `clear_seconds` span."""

import numpy as np
import pytest

from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.shots.timeline import decode_timeline
from tests.support.media import create_random_texture, write_video


def detect_shots(path):
    """Return, for each shot in `path`, its start in seconds and the list of its windows' `clear_seconds`
    spans.
    """
    *windows, _ = decode_timeline(MediaFile(path, 7200, 10**7), [], [])
    shots = {}
    for window in windows:
        shots.setdefault(window.shot_info.shot, (window.start_seconds, []))[1].append(
            window.shot_info.clear_seconds
        )
    assert list(shots) == list(range(len(shots)))
    return list(shots.values())


def create_dissolve_frames(start_frame, end_frame, frame_count):
    """Return `frame_count` frames that interpolate linearly from `start_frame` to `end_frame`."""
    return [
        (start_frame + (end_frame - 1.0 * start_frame) * (step + 0.5) / frame_count).astype(np.uint8)
        for step in range(frame_count)
    ]


def test_slides_that_differ_only_in_title_are_separate_shots(sample_data_directory):
    assert [
        start for start, _ in detect_shots(sample_data_directory / "faults" / "slides" / "slides.mp4")
    ] == [0, 4, 11]


@pytest.mark.parametrize("gray_level", [0, 255])
def test_fade_ends_shot_and_is_excluded_from_clear_span(tmp_path, gray_level):
    first_frame, second_frame, blank_frame = (
        create_random_texture(0),
        create_random_texture(1),
        np.full_like(create_random_texture(0), gray_level),
    )
    frames = (
        [first_frame] * 50
        + create_dissolve_frames(first_frame, blank_frame, 25)
        + create_dissolve_frames(blank_frame, second_frame, 25)
        + [second_frame] * 50
    )
    (_, first_clear_spans), (cut_seconds, second_clear_spans) = detect_shots(
        write_video(tmp_path / "a.mp4", frames)
    )
    assert cut_seconds == pytest.approx(3, abs=0.1)
    assert 2 <= first_clear_spans[-1][1] < 2.7 and 3.3 < second_clear_spans[0][0] <= 4


@pytest.mark.parametrize("frame_count", [12, 25, 50])
def test_dissolve_ends_shot_at_its_midpoint(tmp_path, frame_count):
    frames = (
        [create_random_texture(0)] * 75
        + create_dissolve_frames(create_random_texture(0), create_random_texture(1), frame_count)
        + [create_random_texture(1)] * 75
    )
    (_, first_clear_spans), (cut_seconds, second_clear_spans) = detect_shots(
        write_video(tmp_path / "a.mp4", frames)
    )
    assert cut_seconds == pytest.approx(3 + frame_count / 50, abs=0.15 + frame_count / 100)
    assert first_clear_spans[-1][1] < cut_seconds < second_clear_spans[0][0]


def test_blank_segments_are_shots_and_brief_blank_frames_are_excluded_from_clear_span(tmp_path):
    textured_frame, black_frame = create_random_texture(0), create_random_texture(0) * 0
    shots = detect_shots(
        write_video(
            tmp_path / "a.mp4",
            [black_frame] * 25 + [textured_frame] * 50 + [black_frame] * 3 + [textured_frame] * 47,
        )
    )
    assert shots == [(0, [None]), (1, [(1, 3)]), (3, [(3.12, 5)])]


def test_clear_span_excludes_flash_frames_but_includes_fast_montage(tmp_path):
    def write_shot_sequence(*shot_lengths):
        return write_video(
            tmp_path / "a.mp4",
            [
                create_random_texture(seed)
                for seed, frame_count in enumerate(shot_lengths)
                for _ in range(frame_count)
            ],
        )

    assert detect_shots(write_shot_sequence(5, 45, 5, 45, 5)) == [(0, [(0.2, 2)]), (2, [(2.2, 4)])]
    assert sum(
        end - start
        for _, clear_spans in detect_shots(write_shot_sequence(*[10] * 5))
        for start, end in clear_spans
    ) == pytest.approx(2)
    assert detect_shots(write_shot_sequence(5)) == [(0, [(0, 0.2)])]


def test_brightness_change_is_not_a_shot_boundary(tmp_path):
    frames = (
        [create_random_texture(0)] * 50
        + create_dissolve_frames(create_random_texture(0), create_random_texture(0) // 2, 25)
        + [create_random_texture(0) // 2] * 50
    )
    assert len(detect_shots(write_video(tmp_path / "a.mp4", frames))) == 1


def test_object_motion_during_exposure_change_is_not_a_dissolve(sample_data_directory):
    assert len(detect_shots(sample_data_directory / "clips" / "intel_car-detection.mp4")) == 1
