"""Tests of common video decoding failure modes, on generated inputs."""

import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import Every, Sampling, Spread, Stacks, View
from tests.support import edge_case_media
from tests.support.media import (
    add_cover_art,
    assert_quadrant_colors,
    create_indexed_frames,
    create_quadrant_frame,
    create_random_texture,
    get_decode_error_code,
    read_frame_indices,
    sample_file,
    write_audio,
    write_video,
)

pytestmark = pytest.mark.main_path


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(tmp_path, quarter_turns, is_mirrored):
    # The display matrix rotates the stored frame counterclockwise, then mirrors it.
    stored_frame = np.rot90(
        create_quadrant_frame()[:, ::-1] if is_mirrored else create_quadrant_frame(), -quarter_turns
    )
    path = write_video(
        tmp_path / "a.mp4",
        [stored_frame] * 3,
        prepare=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored),
    )
    assert_quadrant_colors(sample_file(path).frames[0][0])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_anamorphic_video_is_scaled_to_display_aspect_ratio(tmp_path, suffix):
    path = write_video(
        tmp_path / f"a.{suffix}", [create_quadrant_frame(48, 64)] * 3, options={"x264-params": "sar=2/1"}
    )
    assert_quadrant_colors(sample_file(path).frames[0][0])


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("colorspace", [1, 6, 9])
def test_color_conversion_uses_stream_tags(tmp_path, colorspace, color_range, pix_fmt):
    tags = {"colorspace": colorspace, "color_range": color_range}
    assert_quadrant_colors(
        sample_file(
            write_video(tmp_path / "a.mp4", [create_quadrant_frame()] * 3, pix_fmt=pix_fmt, tags=tags)
        ).frames[0][0],
        4,
    )


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_hdr_is_tone_mapped(tmp_path, transfer):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (create_quadrant_frame() / 255) ** 2.4 @ to_bt2020.T
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
        signal = np.where(
            scene <= 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(np.abs(12 * scene - 0.284669)) + 0.559911
        )
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    path = write_video(
        tmp_path / "a.mp4", [(65535 * signal).astype(np.uint16)] * 3, pix_fmt="yuv420p10le", tags=tags
    )
    # The tolerance is high because dark channels of saturated colors are sensitive to rounding.
    assert_quadrant_colors(sample_file(path).frames[0][0], 14)


def test_interlaced_video_is_deinterlaced_to_one_field(tmp_path):
    interlaced_frame = create_quadrant_frame()
    interlaced_frame[1::2] = interlaced_frame[1::2, ::-1]
    path = write_video(
        tmp_path / "a.mkv",
        [interlaced_frame] * 4,
        pix_fmt="yuv422p",
        options={"flags": "+ildct+ilme"},
        tags={"colorspace": 1},
    )
    assert_quadrant_colors(sample_file(path).frames[0][0], 10)


def test_variable_frame_rate_video_is_sampled_by_timestamp(tmp_path):
    times = [*np.arange(50) / 100, *(0.5 + np.arange(10) / 2)]
    path = write_video(tmp_path / "a.mkv", create_indexed_frames(60), times=times)
    assert read_frame_indices(sample_file(path, [0.25, 1.2, 4.6]).frames[0]) == [25, 51, 58]


@pytest.mark.parametrize("suffix", ["mkv", "ts", "mp4"])
def test_start_time_offset_is_excluded_from_duration(tmp_path, suffix):
    sampled_frames = sample_file(
        write_video(tmp_path / f"a.{suffix}", create_indexed_frames(75), times=100 + np.arange(75) / 25)
    )
    assert sampled_frames.duration_seconds == pytest.approx(3, abs=0.05)
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == ([12, 37, 62], [])


def test_missing_header_duration_is_computed_from_stream(tmp_path):
    path = write_video(tmp_path / "a.webm", create_indexed_frames(75), codec="libvpx", muxer={"live": "1"})
    with av.open(str(path)) as container:
        assert container.duration is None
    assert read_frame_indices(sample_file(path).frames[0]) == [12, 37, 62]


@pytest.mark.parametrize("header_duration_ms", [200, 10**8])
def test_wrong_header_duration_affects_neither_sampling_nor_duration_limit(tmp_path, header_duration_ms):
    video_bytes = write_video(tmp_path / "a.mkv", create_indexed_frames(75)).read_bytes()
    duration_offset = video_bytes.index(b"\x44\x89\x88") + 3
    (tmp_path / "a.mkv").write_bytes(
        video_bytes[:duration_offset]
        + struct.pack(">d", header_duration_ms)
        + video_bytes[duration_offset + 8 :]
    )
    assert read_frame_indices(sample_file(tmp_path / "a.mkv").frames[0]) == [12, 37, 62]
    assert get_decode_error_code(tmp_path / "a.mkv", max_duration_seconds=2) == "too_long"


def test_concatenated_mpegts_segments_are_decoded_in_sequence(tmp_path):
    segment_bytes = [
        write_video(
            tmp_path / f"{start_index}.ts", create_indexed_frames(100)[start_index : start_index + 50]
        ).read_bytes()
        for start_index in (0, 50)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(segment_bytes))
    assert read_frame_indices(sample_file(tmp_path / "a.ts", [1, 3]).frames[0]) == [25, 75]


def test_cover_art_is_not_selected_as_video_stream(tmp_path):
    with (
        av.open(str(write_video(tmp_path / "a.mp4", [create_quadrant_frame()] * 5))) as input_container,
        av.open(str(tmp_path / "b.mp4"), "w") as output_container,
    ):
        stream = add_cover_art(
            output_container,
            before_mux=lambda: output_container.add_stream_from_template(input_container.streams.video[0]),
        )
        for packet in input_container.demux():
            if packet.size:
                packet.stream = stream
                output_container.mux(packet)
    assert_quadrant_colors(sample_file(tmp_path / "b.mp4").frames[0][0])
    assert get_decode_error_code(write_audio(tmp_path / "song.mp4", has_cover_art=True)) == "no_video_stream"


@pytest.mark.parametrize("frame_count", [1, 2])
def test_clip_shorter_than_frame_stack_repeats_last_frame(tmp_path, frame_count):
    path = write_video(tmp_path / "a.mp4", create_indexed_frames(frame_count))
    (frames,) = decode_sampled_frames(
        MediaFile(path, 10, 10**6), [Sampling(Stacks(16, 25, Spread(1, 8)), View("fit", 96))]
    ).frames
    assert read_frame_indices(frames) == [0] + [frame_count - 1] * 15


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("orientation", "inverse_transpose"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation_is_applied_to_images(tmp_path, suffix, orientation, inverse_transpose):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(create_quadrant_frame()).transpose(Image.Transpose[inverse_transpose]).save(
        path := tmp_path / f"a.{suffix}", exif=exif, quality=95
    )
    assert_quadrant_colors(sample_file(path).frames[0][0])


def test_long_video_is_sampled_uniformly_with_bounded_frame_count(tmp_path):
    path = write_video(tmp_path / "a.mp4", create_indexed_frames(3600), 1)
    (frames,) = decode_sampled_frames(
        MediaFile(path, 7200, 10**6), [Sampling(Spread(3, 48), View("fit", 96))]
    ).frames
    assert read_frame_indices(frames) == list(range(37, 3600, 75))


@pytest.mark.parametrize(("name", "muxer_options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_truncated_file_decodes_with_warning_that_states_duration(tmp_path, name, muxer_options):
    path = write_video(
        tmp_path / name, [create_random_texture(seed) for seed in range(100)], muxer=muxer_options
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 10])
    (warning,) = (sampled_frames := sample_file(path)).warnings
    assert sampled_frames.duration_seconds == pytest.approx(1.2, abs=0.3)
    assert warning.code == "partial_video" and "of the 4.0 s" in warning.message


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("corrupt_packet_count", [30, 70])
def test_fraction_of_decodable_packets_determines_warning_or_error(
    tmp_path, corrupt_packet_count, thread_count
):
    path = write_video(tmp_path / "a.mp4", create_indexed_frames(100), options={"g": "10", "bf": "0"})
    edge_case_media.corrupt_packets(path, slice(-corrupt_packet_count, None))
    if corrupt_packet_count > 50:
        assert get_decode_error_code(path, thread_count=thread_count) == "damaged_video"
    else:
        sampled_frames = sample_file(path, thread_count=thread_count)
        assert "70% of its frames" in sampled_frames.warnings[0].message
        assert read_frame_indices(sampled_frames.frames[0]) == [11, 35, 58]


@pytest.mark.parametrize(
    ("content", "expected_code"),
    [
        (b"Dear diary, " * 500, "not_a_video"),
        (np.random.default_rng(0).bytes(50_000), "not_a_video"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n", "playlist"),
        (b"ffconcat version 1.0\nfile real.ts\n", "playlist"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42" + bytes(999), "damaged_video"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
def test_non_video_file_is_rejected_by_content_regardless_of_extension(
    tmp_path, name, content, expected_code
):
    write_video(tmp_path / "real.ts", create_indexed_frames(10))
    (tmp_path / name).write_bytes(content)
    assert get_decode_error_code(tmp_path / name) == expected_code


def test_resolution_above_max_pixels_is_rejected(tmp_path):
    Image.fromarray(create_quadrant_frame()).save(tmp_path / "a.png")
    for path in (write_video(tmp_path / "a.mp4", create_indexed_frames(2)), tmp_path / "a.png"):
        assert get_decode_error_code(path, max_pixels=1000) == "resolution_too_high"


@given(st.floats(0, 10_000))
def test_sampler_timestamps_are_sorted_within_duration_and_bounded_in_count(duration_seconds):
    for sampler, max_count in ((Spread(3, 48), 48), (Every(2, 32), 32)):
        times = sampler(duration_seconds)
        assert (
            1 <= len(times) <= max_count
            and times == sorted(times)
            and 0 <= times[0] <= times[-1] <= duration_seconds
        )
