"""Tests of highlight selection, and that each output format contains exactly the selected moments."""

import csv
import json
from fractions import Fraction
from itertools import accumulate, pairwise

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import memorability
from memorability_core.errors import MemorabilityError
from memorability_core.files.input_file import InputFile
from memorability_core.highlights import HIGHLIGHT_DISCLAIMER, HighlightOptions, choose_highlight
from memorability_worker.highlights import write_highlight
from memorability_worker.media.sampling import View
from tests.support import edge_case_media
from tests.support.media import (
    create_indexed_frames,
    decode_all_frames,
    get_tone_frequency,
    measure_tone_frequencies,
    read_frame_indices,
    sample_file,
    write_video,
    write_video_with_audio,
)
from tests.support.overlays import create_logo_card
from tests.support.processes import run_cli
from tests.support.synthetic_results import create_timeline_result, create_window

# Each window is (start_seconds, end_seconds, score, shot). Seconds 1 to 2 and 4 to 6 score highest.
SYNTHETIC_WINDOWS = [
    (0, 1, 0.5, 0),
    (1, 2, 0.9, 1),
    (2, 4, None, 2),
    (4, 5, 0.8, 3),
    (5, 6, 0.8, 3),
    (6, 7, 0.4, 4),
]


def select_moment_spans(result, seconds, format="mp4"):
    """Return the (start_seconds, end_seconds) of each moment in a highlight of `result` that lasts up to
    `seconds`.
    """
    highlight = choose_highlight(result, HighlightOptions(format=format, seconds=seconds))
    return [(moment.start_seconds, moment.end_seconds) for moment in highlight.moments]


def write_highlight_file(session, video_path, output_path, windows=SYNTHETIC_WINDOWS, video_name="a.mp4"):
    """Write a highlight of up to 3 seconds of `video_path`, scored as `windows`, to `output_path`.

    Return `output_path`, whose suffix selects the format.
    """
    result = create_timeline_result(
        *(create_window(*window_fields) for window_fields in windows), video=video_name
    )
    options = HighlightOptions(format=output_path.suffix[1:], seconds=3)
    with InputFile(video_path) as file:
        write_highlight(session.worker.pipeline.decoders, file, result, options, output_path, "a.mp4")
    return output_path


@given(
    st.lists(
        st.tuples(st.integers(5, 45), st.none() | st.floats(0, 1), *[st.booleans()] * 3),
        min_size=1,
        max_size=12,
    ),
    st.floats(0.5, 30),
)
def test_moments_are_eligible_disjoint_ordered_within_one_shot_and_of_requested_duration(
    window_specs, seconds
):
    boundary_seconds = [
        0,
        *(tenths / 10 for tenths in accumulate(window_spec[0] for window_spec in window_specs)),
    ]
    shot_indices = accumulate(window_spec[2] for window_spec in window_specs)
    windows = [
        create_window(*span, window_spec[1], shot_index, *window_spec[3:])
        for span, window_spec, shot_index in zip(
            pairwise(boundary_seconds), window_specs, shot_indices, strict=True
        )
    ]
    eligible_windows = [
        candidate for candidate in windows if candidate.frames and not candidate.frames[0].unfamiliar
    ]
    if not eligible_windows:
        with pytest.raises(MemorabilityError, match="blank, or unlike"):
            select_moment_spans(create_timeline_result(*windows), seconds)
        return
    moments = select_moment_spans(create_timeline_result(*windows), seconds)
    assert all(previous_moment[1] <= next_moment[0] for previous_moment, next_moment in pairwise(moments))
    for start, end in moments:
        overlapping_windows = [
            candidate
            for candidate in windows
            if candidate.start_seconds < end and start < candidate.end_seconds
        ]
        assert (
            all(candidate in eligible_windows for candidate in overlapping_windows)
            and len({candidate.shot for candidate in overlapping_windows}) == 1
            and end - start > 0.49
        )
    max_seconds = min(
        seconds, sum(candidate.end_seconds - candidate.start_seconds for candidate in eligible_windows)
    )
    assert max_seconds - 0.51 <= sum(end - start for start, end in moments) <= max_seconds + 0.01
    ((frame_seconds, _),) = select_moment_spans(create_timeline_result(*windows), seconds, "png")
    assert [
        candidate.short_term for candidate in eligible_windows if candidate.frames[0].seconds == frame_seconds
    ] == [max(candidate.short_term for candidate in eligible_windows)]


def test_short_shot_is_selected_whole_and_long_shot_is_trimmed_to_best_span():
    scores_and_shots = [(0.80, 0), (0.74, 0), (0.76, 1), (0.73, 1)]
    two_shot_result = create_timeline_result(
        *(
            create_window(3 * index, 3 * index + 3, *score_and_shot)
            for index, score_and_shot in enumerate(scores_and_shots)
        )
    )
    assert select_moment_spans(two_shot_result, 6) == select_moment_spans(two_shot_result, 6.4) == [
        (0, 6)
    ] and select_moment_spans(two_shot_result, 8) == [(0, 6), (6, 8)]
    one_shot_result = create_timeline_result(
        *(
            create_window(3 * index, 3 * index + 3, score, 0)
            for index, score in enumerate([0.6, 0.65, 0.7, 0.64, 0.6])
        )
    )
    assert select_moment_spans(one_shot_result, 4) == [(5, 9)]


@pytest.mark.parametrize(
    ("name", "video_start_seconds", "audio_start_seconds"),
    [("a.mp4", 0, 0), ("a.mp4", 5, 5), ("a.mp4", 2, 0), ("a.mkv", 7, 5), ("a.ts", 2, 1)],
)
def test_clip_contains_selected_frames_with_synchronized_audio(
    session, tmp_path, name, video_start_seconds, audio_start_seconds
):
    silent_video_path = write_video(tmp_path / "silent.mp4", create_indexed_frames(175))
    output_path = write_highlight_file(
        session,
        write_video_with_audio(tmp_path / name, silent_video_path, video_start_seconds, audio_start_seconds),
        tmp_path / "out.mp4",
    )
    frames, frame_rate = decode_all_frames(output_path)
    assert (read_frame_indices(frames), frame_rate) == ([*range(25, 50), *range(100, 150)], 25)
    assert measure_tone_frequencies(output_path, [0.02, 0.92, 1.02, 1.92, 2.02, 2.92]) == [
        *map(get_tone_frequency, (1, 1, 4, 4, 5, 5))
    ]


def test_clip_of_variable_frame_rate_or_corrupt_video_contains_displayed_frames(session, tmp_path):
    times = [0, 0.4, 1, 1.6, 2, 4, 4.2, 5.6, 6, 6.9]
    video_path = write_video(tmp_path / "a.mkv", create_indexed_frames(10), times=times)
    assert list(
        dict.fromkeys(
            read_frame_indices(
                decode_all_frames(write_highlight_file(session, video_path, tmp_path / "a.mp4"))[0]
            )
        )
    ) == [
        2,
        3,
        5,
        6,
        7,
    ]
    video_path = write_video(
        tmp_path / "b.mp4", create_indexed_frames(175), options={"g": "10", "bf": "0", "sc_threshold": "0"}
    )
    edge_case_media.corrupt_packets(video_path, slice(110, 120))
    frame_indices = read_frame_indices(
        decode_all_frames(write_highlight_file(session, video_path, tmp_path / "c.mp4"))[0]
    )
    assert frame_indices == [*range(25, 50), *range(100, 110), *[109] * 10, *range(120, 150)]


@pytest.mark.parametrize(
    "name",
    [
        "mediabunny_rotate-buck-bunny.mp4",
        "mediabunny_sar_2x1.mp4",
        "media3_hlg10-color-test.mp4",
        "media3_bear-vp9-odd-dimensions.webm",
    ],
)
def test_exported_frame_and_clip_match_scored_frame_at_full_resolution(
    session, sample_data_directory, tmp_path, name
):
    video_path, windows = sample_data_directory / "formats" / name, [(0, 0.1, 0.5, 0)]
    frame = np.asarray(Image.open(write_highlight_file(session, video_path, tmp_path / "a.png", windows)))
    with av.open(str(video_path)) as container:
        stream = container.streams.video[0]
        assert sorted(frame.shape[:2]) == sorted(
            [stream.codec_context.width * (stream.sample_aspect_ratio or 1), stream.codec_context.height]
        )
    exported_frames, scored_frames = (
        sample_file(path, [0.05], View("squash", 64)).frames[0] for path in (tmp_path / "a.png", video_path)
    )
    assert np.abs(exported_frames.astype(int) - scored_frames).mean() < 5
    clip_frame = Image.fromarray(
        sample_file(
            write_highlight_file(session, video_path, tmp_path / "a.mp4", windows),
            [0.05],
            View("fit", max(frame.shape) // 2 * 2),
        ).frames[0][0]
    )
    assert clip_frame.size == (frame.shape[1] // 2 * 2, frame.shape[0] // 2 * 2)
    assert np.abs(np.asarray(clip_frame, int) - frame[: clip_frame.height, : clip_frame.width]).mean() < 5


@pytest.mark.parametrize(
    ("frame_rate", "timecode", "first_frame_index"),
    [
        (25, None, 0),
        (Fraction(24000, 1001), "01:00:00:00", 86400),
        (Fraction(30000, 1001), None, 0),
        (Fraction(30000, 1001), "00:10:00;00", 17982),
        (12, None, 0),
    ],
)
def test_otio_and_edl_files_round_trip_to_frames_of_clip(
    session, otio, tmp_path, frame_rate, timecode, first_frame_index
):
    silent_video_path = write_video(
        tmp_path / "silent.mp4", create_indexed_frames(round(7 * frame_rate)), frame_rate
    )
    video_path = write_video_with_audio(
        tmp_path / "a.mov", silent_video_path, 2, 0, {"timecode": timecode} if timecode else {}
    )
    expected_indices = read_frame_indices(
        decode_all_frames(write_highlight_file(session, video_path, tmp_path / "out.mp4"))[0]
    )

    def to_frame_indices(time_range):
        return range(
            round(time_range.start_time.value) - first_frame_index,
            round(time_range.end_time_exclusive().value) - first_frame_index,
        )

    otio_timeline = otio.adapters.read_from_file(
        str(write_highlight_file(session, video_path, tmp_path / "a.otio"))
    )
    for track in otio_timeline.video_tracks()[0], otio_timeline.audio_tracks()[0]:
        assert [
            frame_index for clip in track for frame_index in to_frame_indices(clip.source_range)
        ] == expected_indices
        assert (
            track[0].source_range.start_time.rate == float(frame_rate)
            and to_frame_indices(track[0].available_range())[0] == 0
        )
    markers = [marker for clip in otio_timeline.video_tracks()[0] for marker in clip.markers]
    assert [marker.name.split(" at")[0] for marker in markers] == ["50%", "90%", "blank", "80%", "80%", "40%"]
    assert [
        frame_index
        for marker in markers
        if marker.color == "GREEN"
        for frame_index in to_frame_indices(marker.marked_range)
    ] == expected_indices

    edl_path = write_highlight_file(session, video_path, tmp_path / "a.edl", video_name="a\n009  AX V C.mov")
    rate_multiplier = 2 if frame_rate == 12 else 1
    (track,) = otio.adapters.read_from_file(str(edl_path), rate=float(frame_rate * rate_multiplier)).tracks
    assert [
        frame_index // rate_multiplier
        for clip in track
        for frame_index in to_frame_indices(clip.source_range)
    ][::rate_multiplier] == expected_indices
    assert edl_path.read_text().count("* LOC:") == 3 and HIGHLIGHT_DISCLAIMER in edl_path.read_text()
    if ";" not in (timecode or ""):  # The EDL reader ignores markers with drop-frame timecodes.
        marker_start_frames = [
            marker.marked_range.start_time.value for clip in track for marker in clip.markers
        ]
        assert marker_start_frames == pytest.approx(
            [0, frame_rate * rate_multiplier, 2 * frame_rate * rate_multiplier], abs=1
        )


def test_highlight_command_selects_top_in_distribution_moments_and_overwrites_only_highlights(
    reference_images, otio, score_paths, tmp_path
):
    high_score_photo, low_score_photo = reference_images
    logo_frame = np.asarray(Image.fromarray(create_logo_card(0)).resize((256, 256)))
    video_path = write_video(
        tmp_path / "a.mp4",
        [
            frame
            for frame in (low_score_photo * 0, low_score_photo, logo_frame, high_score_photo)
            for _ in range(10)
        ],
        10,
    )
    command_result = run_cli("highlight", video_path, "--seconds", 9, "--out", tmp_path / "out.mp4", "--json")
    moments = json.loads(command_result.stdout)["moments"]
    assert [(moment["start_seconds"], moment["end_seconds"]) for moment in moments] == [(1, 2), (3, 4)]
    assert "Only 2.0 s" in command_result.stderr and "does not judge order or story" in command_result.stderr

    for name in ("out.mp4", "a.PNG", "a.jpeg", "a.otio", "a.edl") * 2:
        (moment,) = memorability.highlight(video_path, tmp_path / name, 1).moments
        assert 3 <= moment.start_seconds < 4
    assert np.abs(np.asarray(Image.open(tmp_path / "a.PNG"), int) - high_score_photo).mean() < 3
    assert score_paths([tmp_path / "a.PNG"])[0].short_term == pytest.approx(moment.score, abs=0.005)

    original_bytes = video_path.read_bytes()
    for source_path, output_name, seconds, expected_message in [
        (video_path, "a.mp4", 1, "one of the inputs"),
        (tmp_path / "out.mp4", "a.mp4", 1, "not an earlier highlight"),
        (video_path, "a.gif", 1, "must end in"),
        (video_path, "b.mp4", float("nan"), "seconds"),
        (tmp_path / "a.PNG", "b.mp4", 1, "A still"),
        (
            write_video(tmp_path / "logo.mp4", [logo_frame] * 10),
            "b.jpg",
            1,
            "unlike the model's training data",
        ),
    ]:
        with pytest.raises(MemorabilityError, match=expected_message):
            memorability.highlight(source_path, tmp_path / output_name, seconds)
    assert video_path.read_bytes() == original_bytes and not [*tmp_path.glob("b.*")]

    assert run_cli("score", video_path, "--timeline-out", tmp_path / "t.csv").returncode == 0
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [(row["shot"], row["note"]) for row in rows] == [
        *zip("0123", ["blank", "", "unfamiliar", ""], strict=True)
    ]
    assert float(rows[3]["short_term"]) == pytest.approx(moments[1]["score"], abs=1e-5)
