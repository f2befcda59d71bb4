"""Tests of valid but unusual videos, which decoders often render incorrectly or report as corrupt."""

import struct

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext
from PIL import Image

from memorability_core.errors import MemorabilityError
from memorability_worker.media.sampling import View
from tests.conftest import DECODING_FAULT_PATHS, SAMPLE_DATA_DIRECTORY
from tests.support import edge_case_media
from tests.support.media import (
    assert_quadrant_colors,
    compute_window_ranges,
    create_indexed_frames,
    create_quadrant_frame,
    create_random_texture,
    get_decode_error_code,
    read_frame_indices,
    sample_file,
    write_video,
)

EDGE_CASE_PATHS = [path for path in DECODING_FAULT_PATHS if "clean" not in path.name]


def assert_decodes_to_frames(path, times, expected_indices, expected_duration_seconds):
    """Assert that `path` decodes without warnings, with the frames `expected_indices` at `times` (in
    seconds).

    Its duration must be within 0.1 seconds of `expected_duration_seconds`.
    """
    sampled_frames = sample_file(path, times)
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == (expected_indices, [])
    assert sampled_frames.duration_seconds == pytest.approx(expected_duration_seconds, abs=0.1)


@pytest.mark.parametrize("path", EDGE_CASE_PATHS or [SAMPLE_DATA_DIRECTORY], ids=lambda path: path.name)
def test_edge_case_file_matches_its_clean_reference(sample_data_directory, path):
    reference_path = next(
        candidate_path
        for pattern in (f"{path.stem}_clean.*", "clean.*")
        for candidate_path in path.parent.glob(pattern)
    )
    actual, offset_seconds = (
        sample_file(path, [1.2, 2.2, 3.2, 6.2], View("squash", 32)),
        path.stem.endswith("cut_start"),
    )
    expected = sample_file(
        reference_path, [offset_seconds + time for time in (1.2, 2.2, 3.2, 6.2)], View("squash", 32)
    )
    assert not actual.warnings and actual.duration_seconds + offset_seconds == pytest.approx(
        expected.duration_seconds, abs=0.05
    )
    assert (
        np.abs(actual.frames[0].astype(int) - expected.frames[0])
        .mean((1, 2, 3))[: 3 + ("alpha" not in path.name)]
        .max()
        < 6
    )


@pytest.mark.parametrize("dropped_packet_count", [0, 7])
def test_field_coded_video_decodes_completely(tmp_path, dropped_packet_count):
    path = edge_case_media.remux_video(
        edge_case_media.write_field_coded_video(tmp_path / "a.ts"),
        tmp_path / "b.ts",
        lambda packets: packets[dropped_packet_count:],
    )
    first_frame_index = 10 if dropped_packet_count else 0
    assert_decodes_to_frames(
        path,
        [0.01, 0.11, 0.49, 0.79],
        [first_frame_index + index for index in (0, 2, 12, 19)],
        (30 - first_frame_index) / 25,
    )


@pytest.mark.parametrize(
    ("codec", "suffix"), [("libx264", "ts"), ("libx264", "mkv"), ("mpeg2video", "ts"), ("mpeg4", "avi")]
)
def test_video_starts_at_first_key_frame(tmp_path, codec, suffix):
    options = {"g": "80", "bf": "0", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    complete_video_path = write_video(
        tmp_path / f"a.{suffix}", create_indexed_frames(100), codec=codec, options=options
    )
    assert_decodes_to_frames(
        edge_case_media.remux_video(
            complete_video_path, tmp_path / f"b.{suffix}", lambda packets: packets[5:]
        ),
        [0.01, 0.5],
        [80, 92],
        0.8,
    )


def test_mpegts_timestamp_wraparound_is_handled(tmp_path):
    path = write_video(
        tmp_path / "a.ts", create_indexed_frames(100), times=2**33 / 90_000 - 2 + np.arange(100) / 25
    )
    assert_decodes_to_frames(path, [1.01, 3.01], [25, 75], 4)


@pytest.mark.parametrize(
    "segment_settings",
    [
        [("libx264", {}), ("libx264", {"mpegts_start_pid": "300"})],
        [("libx264", {}), ("mpeg2video", {"mpegts_start_pid": "300"})],
        [
            ("libx264", {}),
            ("libx264", {"mpegts_start_pid": "300", "mpegts_service_id": "7", "mpegts_pmt_start_pid": "99"}),
        ],
        [("libx264", {}), ("libx264", {"mpegts_start_pid": "300"}), ("libx264", {})],
        [("libx264", {}), ("libx264", {"mpegts_start_pid": "300"}), ("libx264", {"mpegts_start_pid": "400"})],
    ],
    ids=["pid", "codec", "programme", "and back", "twice"],
)
@pytest.mark.parametrize("mux_rate", ["1", "4000000"], ids=["small", "padded"])
def test_mpegts_video_is_followed_across_pid_codec_and_program_changes(tmp_path, segment_settings, mux_rate):
    segment_bytes = [
        write_video(
            tmp_path / "part.ts",
            create_indexed_frames(600)[200 * index : 200 * index + 200],
            codec=codec,
            muxer=muxer_options | {"muxrate": mux_rate},
        ).read_bytes()
        for index, (codec, muxer_options) in enumerate(segment_settings)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(segment_bytes))
    assert_decodes_to_frames(
        tmp_path / "a.ts",
        [8 * index + 4.01 for index in range(len(segment_settings))],
        [100, 300, 500][: len(segment_settings)],
        8 * len(segment_settings),
    )


@pytest.mark.parametrize(
    "options", [{"g": "25", "bf": "2"}, {"x264-params": "keyint=15:open-gop=1:scenecut=0"}]
)
@pytest.mark.parametrize(
    "edits", [[(0, 20), (70, 30)], [(None, 25), (0, 20), (70, 30)], [(0, 20), (None, 50), (70, 30)]]
)
def test_edit_list_with_gap_is_not_reported_as_corrupt(tmp_path, edits, options):
    sampled_frames = sample_file(
        edge_case_media.write_edit_list_video(tmp_path / "a.mp4", edits, options=options), [0.41, 60]
    )
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == ([10, 99], [])


def test_overstated_header_duration_is_not_reported_as_corrupt(tmp_path):
    video_bytes = write_video(tmp_path / "a.mkv", create_indexed_frames(75)).read_bytes()
    duration_offset = video_bytes.index(b"\x44\x89\x88") + 3
    (tmp_path / "a.mkv").write_bytes(
        video_bytes[:duration_offset] + struct.pack(">d", 60_000) + video_bytes[duration_offset + 8 :]
    )
    assert_decodes_to_frames(tmp_path / "a.mkv", [1.01], [25], 3)


@pytest.mark.parametrize(("suffix", "codec"), [("avi", "mpeg4"), ("flv", "flv"), ("mkv", "libx264")])
def test_incomplete_download_produces_partial_video_warning(tmp_path, suffix, codec):
    video_bytes = write_video(
        path := tmp_path / f"a.{suffix}", [create_random_texture(index) for index in range(200)], codec=codec
    ).read_bytes()
    path.write_bytes(video_bytes[: len(video_bytes) // 2].ljust(len(video_bytes) * (suffix == "mkv"), b"\0"))
    assert [warning.code for warning in sample_file(path).warnings] == ["partial_video"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_motion_photo_is_decoded_from_its_longest_track(tmp_path, suffix):
    with av.open(str(path := tmp_path / f"a.{suffix}"), "w") as container:
        still_stream = container.add_stream("libx264", 1, width=256, height=256)
        motion_stream = container.add_stream("libx264", 25, width=96, height=64)
        for stream, frames in (
            (still_stream, [create_random_texture(0, 256)] * 2),
            (motion_stream, create_indexed_frames(50)),
        ):
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(stream.encode())
    assert_decodes_to_frames(path, [1.01], [25], 2)


def test_frames_stay_upright_when_rotation_changes_mid_stream(tmp_path):
    def encode_rotated_segment(quarter_turns):
        untagged_path = write_video(
            tmp_path / "plain.ts",
            [np.rot90(create_quadrant_frame(), -quarter_turns)] * 25,
            options={"g": "10"},
        )
        with av.open(str(untagged_path)) as container:
            filter_description = (
                f"h264_metadata=display_orientation=insert:rotate={90 * quarter_turns}"
                if quarter_turns
                else "null"
            )
            bitstream_filter = BitStreamFilterContext(filter_description, container.streams.video[0])
            tagged_packets = [
                tagged_packet
                for packet in container.demux()
                if packet.size
                for tagged_packet in bitstream_filter.filter(packet)
            ]
            return edge_case_media.remux_video(
                untagged_path, tmp_path / "part.ts", lambda _: tagged_packets
            ).read_bytes()

    (tmp_path / "a.ts").write_bytes(
        encode_rotated_segment(0) + encode_rotated_segment(1) + encode_rotated_segment(0)
    )
    for frame in sample_file(tmp_path / "a.ts", [0.5, 1.3, 1.9, 2.5]).frames[0]:
        assert_quadrant_colors(frame)


def test_container_clean_aperture_crop_is_applied(tmp_path):
    padded_frame = np.pad(create_quadrant_frame(), ((16, 0), (0, 64), (0, 0)), constant_values=255)
    aperture_box = b"clap" + struct.pack(">8i", 96, 1, 64, 1, -32, 1, 8, 1)
    parent_box_types = [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"]
    path = edge_case_media.add_mp4_box(
        write_video(tmp_path / "a.mov", [padded_frame] * 3), parent_box_types, aperture_box
    )
    assert_quadrant_colors(frame := sample_file(path).frames[0][0])
    assert frame.min(2).max() < 128


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.apng", "apng", "rgba"),
    ],
)
def test_transparent_video_is_composited_on_white(tmp_path, name, codec, pix_fmt):
    rgba = np.dstack(
        [create_quadrant_frame(), np.broadcast_to(np.repeat([255, 0], 48).astype(np.uint8), (64, 96))]
    )
    frame = sample_file(write_video(tmp_path / name, [rgba] * 3, codec=codec, pix_fmt=pix_fmt)).frames[0][1]
    assert (
        frame[:, 52:].min() > 250
        and np.abs(frame[8:24, 8:40].astype(int) - create_quadrant_frame()[0, 0]).max() < 8
    )


@pytest.mark.parametrize(("width", "height", "matrix"), [(1296, 864, "ITU709"), (720, 480, "ITU601")])
def test_untagged_color_matrix_is_inferred_from_resolution(tmp_path, width, height, matrix):
    path = write_video(tmp_path / "a.mp4", [create_quadrant_frame(width, height)] * 2, matrix=matrix)
    with av.open(str(path)) as container:
        assert next(container.decode()).colorspace == 2
    assert_quadrant_colors(sample_file(path).frames[0][0], 4)


@pytest.mark.parametrize(("white_nits", "expected"), [(203, [40, 128, 255]), (2000, None)])
def test_pq_reference_white_is_compressed_only_when_brighter_pixels_exist(tmp_path, white_nits, expected):
    nits = np.repeat([203 * (40 / 255) ** 2.4, 203 * (128 / 255) ** 2.4, 203, white_nits], 24)
    power = (nits / 10_000) ** (2610 / 16384)
    luma = 64 + 876 * ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    planes = np.stack([np.broadcast_to(plane, (64, 96)) for plane in (luma.round(), 512, 512)], 2)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=96, height=64, pix_fmt="yuv444p16le")
        frame = av.VideoFrame.from_ndarray((64 * planes).astype(np.uint16), "yuv444p16le", channel_last=True)
        for target in (stream.codec_context, frame):
            target.color_trc, target.color_primaries, target.colorspace, target.color_range = 16, 9, 9, 1
        container.mux(stream.encode(frame) + stream.encode())
    dark, gray, white, brightest = sample_file(tmp_path / "a.mkv").frames[0][0][32, 12::24, 1].tolist()
    assert (dark, gray, brightest) == (40, 128, 255) and (white == 255 if expected else 235 < white < 250)


def test_video_with_non_utf8_title_decodes(tmp_path):
    path = write_video(
        tmp_path / "a.mkv",
        create_indexed_frames(25),
        prepare=lambda stream: stream.metadata.update(title="cafe!"),
    )
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert_decodes_to_frames(path, [0.5], [12], 1)


def write_single_frame_video(path, seconds):
    """Write to `path` a video whose only frame lasts `seconds`, and return `path`."""

    def set_packet_duration(packets):
        packets[0].duration = round(seconds / packets[0].time_base)
        return packets

    return edge_case_media.remux_video(
        write_video(path.with_stem("plain"), create_indexed_frames(1)), path, set_packet_duration
    )


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_last_frame_duration_counts_toward_duration_limit(tmp_path, suffix):
    path = write_single_frame_video(tmp_path / f"a.{suffix}", 100_000)
    assert get_decode_error_code(path) == "too_long"
    with pytest.raises(MemorabilityError, match="over the limit"):
        compute_window_ranges(path)
    assert compute_window_ranges(write_single_frame_video(path, 7000)) == [(0, 7000)]


def test_window_never_spans_two_slides(tmp_path):
    slides = [np.full((270, 480, 3), 255, np.uint8) for _ in range(3)]
    for index, slide in enumerate(slides):
        slide[30:50, 40 : 120 + 60 * index] = 0
    path = write_video(tmp_path / "a.mp4", [slides[0]] * 40 + [slides[1]] * 70 + [slides[2]] * 40, 10)
    assert np.allclose(compute_window_ranges(path), [(0, 4), (4, 7.5), (7.5, 11), (11, 15)])


@pytest.mark.parametrize("suffix", ["webp", "avif"])
def test_animated_image_is_decoded_as_video(tmp_path, suffix):
    frames = [Image.fromarray(frame).convert("RGBA") for frame in create_indexed_frames(4)]
    for frame in frames:
        frame.paste((255, 0, 0, 0), (0, 0, 96, 16))
    frames[0].save(
        path := tmp_path / f"a.{suffix}",
        save_all=True,
        append_images=frames[1:],
        duration=[500, 2000, 500, 1000],
        quality=95,
    )
    assert_decodes_to_frames(path, [0.2, 2.2, 2.7, 3.9], [0, 1, 2, 3], 4)
    assert sample_file(path).frames[0][:, :12].min() > 250
    assert compute_window_ranges(path)[-1][1] == 4
    assert get_decode_error_code(path, max_duration_seconds=3) == "too_long"
