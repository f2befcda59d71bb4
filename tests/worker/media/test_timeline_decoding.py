"""Tests that one decode yields a timeline's windows, their frames, and the frames of the whole video."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from memorability_core.errors import MemorabilityError
from memorability_worker.media.decoding import video
from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.processes.pool import DecoderPool
from memorability_worker.media.sampling import Sampling, Spread, Stacks, View
from memorability_worker.media.shots.timeline import decode_timeline
from memorability_worker.media.shots.windows import WindowSplitter
from tests.conftest import FAULT_PATHS
from tests.support import edge_case_media
from tests.support.media import (
    compute_window_ranges,
    create_indexed_frames,
    create_random_texture,
    read_frame_indices,
    sample_file,
    write_static_clip,
    write_video,
)

FRAME_SAMPLING = Sampling(Spread(3, 48), View("fit", 96))


def create_shot_frames(*shot_lengths):
    """Return numbered frames that form shots of `shot_lengths` frames, on alternating black and white
    backgrounds.

    Only a 6-pixel stripe encodes the frame index.
    """
    background_levels = [
        255 * (shot_index % 2) for shot_index, length in enumerate(shot_lengths) for _ in range(length)
    ]
    frames = [np.full((64, 96, 3), background_level, np.uint8) for background_level in background_levels]
    for frame, numbered_frame in zip(frames, create_indexed_frames(len(frames)), strict=True):
        frame[30:36] = numbered_frame[30:36]
    return frames


def assert_timeline_decode_matches_plain_decode(media_file):
    """Assert that `decode_timeline` and `decode` return the same whole-video frames, duration and warnings
    for `media_file`.
    """
    *_, actual = decode_timeline(media_file, [FRAME_SAMPLING], [FRAME_SAMPLING])
    expected = decode_sampled_frames(media_file, [FRAME_SAMPLING])
    assert np.array_equal(actual.frames, expected.frames)
    assert (actual.duration_seconds, actual.warnings) == (expected.duration_seconds, expected.warnings)


def test_windows_split_at_shot_boundary(tmp_path):
    path = write_video(tmp_path / "a.mp4", [create_random_texture(0)] * 45 + [create_random_texture(1)] * 150)
    assert np.allclose(compute_window_ranges(path), [(0, 1.8), (1.8, 4.8), (4.8, 7.8)])


@given(st.floats(0.01, 7200), st.lists(st.floats(0, 1), max_size=30))
def test_windows_tile_video_identically_with_eager_or_lazy_splitting(duration_seconds, cut_fractions):
    eager_splitter, lazy_splitter, eager_spans, lazy_spans = (
        WindowSplitter(duration_seconds),
        WindowSplitter(duration_seconds),
        [],
        [],
    )
    for cut_seconds in sorted(fraction * duration_seconds for fraction in cut_fractions):
        eager_spans += [
            *eager_splitter.extend_shot(cut_seconds / 2),
            *eager_splitter.extend_shot(cut_seconds),
            *eager_splitter.add_boundary(cut_seconds),
        ]
        lazy_spans += lazy_splitter.add_boundary(cut_seconds)
    eager_spans += eager_splitter.flush()
    assert eager_spans == [*lazy_spans, *lazy_splitter.flush()]
    assert [start for start, _ in eager_spans] + [duration_seconds] == [0] + [end for _, end in eager_spans]
    assert all(min(0.499, duration_seconds) <= end - start <= 4.51 for start, end in eager_spans)


def test_window_frames_lie_within_window_and_near_requested_timestamps(tmp_path):
    path = write_video(tmp_path / "a.mp4", create_shot_frames(13, 62, 19, 410, 14))
    stack_sampling = Sampling(Stacks(8, 25, Spread(1, 1)), FRAME_SAMPLING.view)
    *decoded_windows, _ = decode_timeline(MediaFile(path, 60, 10**6), [FRAME_SAMPLING, stack_sampling], [])
    assert {13, 75, 94, 504} <= {round(25 * window.start_seconds) for window in decoded_windows}
    for window in decoded_windows:
        start, end, (spread_indices, stack_indices) = (
            window.start_seconds,
            window.end_seconds,
            map(read_frame_indices, window.frames),
        )
        assert all(
            int(25 * start + 0.01) <= frame_index < 25 * end - 0.01
            for frame_index in spread_indices + stack_indices
        )
        assert np.abs(np.divide(spread_indices, 25) - start - FRAME_SAMPLING.times(end - start)).max() < 0.25
        assert np.diff(stack_indices).tolist() == [1] * 7


def test_packet_index_is_read_once_and_track_is_decoded_once(tmp_path, monkeypatch):
    calls = []
    for name in ("_scan_container", "decode_track"):
        original_function = getattr(video, name)
        monkeypatch.setattr(
            video,
            name,
            lambda *args, function_name=name, function=original_function: (
                calls.append(function_name) or function(*args)
            ),
        )
    list(
        decode_timeline(
            MediaFile(write_video(tmp_path / "a.mp4", create_shot_frames(50, 90)), 60, 10**6),
            [FRAME_SAMPLING],
            [FRAME_SAMPLING],
        )
    )
    assert calls == ["_scan_container", "decode_track"]


def test_scoring_with_timeline_calls_decoder_once(score_paths, tmp_path, monkeypatch):
    calls, original_method = [], DecoderPool._iter_results
    monkeypatch.setattr(DecoderPool, "_iter_results", lambda *args: calls.append(1) or original_method(*args))
    (result,) = score_paths([write_static_clip(tmp_path / "a.mp4", 4711)], timeline=True)
    assert len(calls) == 1 and result.timeline[0].short_term == pytest.approx(result.short_term, abs=1e-4)


def test_peak_memory_does_not_scale_with_shot_duration(tmp_path):
    peak_bytes, large_frame_sampling = [], Sampling(Spread(3, 48), View("squash", 224))
    for seconds in (30, 120):
        media_file = MediaFile(
            write_video(tmp_path / "a.mp4", [create_random_texture(0)] * 5 * seconds, 5), 600, 10**6
        )
        tracemalloc.start()
        assert sum(1 for _ in decode_timeline(media_file, [large_frame_sampling], [])) == seconds // 3 + 1
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.5 * peak_bytes[0]


@pytest.mark.parametrize(
    "corrupt_slice", [slice(-30, None), slice(0, 20), slice(41, 44), slice(20, 90)], ids=str
)
def test_corrupt_packets_have_same_outcome_with_and_without_timeline(tmp_path, corrupt_slice):
    path = write_video(tmp_path / "a.mp4", create_indexed_frames(100), options={"g": "10", "bf": "0"})
    edge_case_media.corrupt_packets(path, corrupt_slice)
    if corrupt_slice == slice(20, 90):
        with pytest.raises(MemorabilityError, match="% of the video decodes"):
            compute_window_ranges(path)
    else:
        assert_timeline_decode_matches_plain_decode(MediaFile(path, 60, 10**6))
        assert (compute_window_ranges(path)[0][0], compute_window_ranges(path)[-1][1]) == (
            0,
            sample_file(path).duration_seconds,
        )


def test_whole_video_frames_of_timeline_decode_match_plain_decode(sample_data_directory, tmp_path):
    Image.fromarray(create_random_texture(0)).save(tmp_path / "a.png")
    small_file_paths = [
        path for path in FAULT_PATHS if path.stat().st_size < 10**6 and "audio_only" not in path.name
    ]
    assert len(small_file_paths) > 10
    for path in (
        tmp_path / "a.png",
        edge_case_media.write_field_coded_video(tmp_path / "a.h264"),
        *small_file_paths,
    ):
        assert_timeline_decode_matches_plain_decode(MediaFile(path, 7200, 10**8))
