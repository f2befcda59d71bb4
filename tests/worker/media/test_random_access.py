"""Tests that a sampled frame equals the frame from a sequential decode, whichever packets are skipped."""

import zlib
from contextlib import suppress
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

from memorability_worker.media.decoding import track_decoder
from memorability_worker.media.decoding.sampled_frames import open_media
from memorability_worker.media.frame_source import FullDecodeRequired
from memorability_worker.media.media_file import MediaFile
from tests.conftest import FAULT_PATHS, SAMPLE_DATA_DIRECTORY
from tests.support import edge_case_media
from tests.support.media import create_indexed_frames, read_frame_indices, sample_file, write_video

OPEN_GOP_OPTIONS = {"x264-params": "keyint=15:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
SHORT_GOP_OPTIONS = {"g": "12", "bf": "2"}
# Encoder, pixel format, encoder options, containers in which packets can be skipped, and other containers.
ENCODINGS = [
    ("libx264", "yuv420p", {"g": "12", "bf": "3"}, "mp4 mkv ts flv nut", "avi h264 mpg"),
    ("libx264", "yuv420p", {"g": "12", "bf": "0"}, "mp4 avi h264", ""),
    ("libx264", "yuv420p", OPEN_GOP_OPTIONS, "mp4 mkv ts", "avi"),
    ("libx264", "yuv420p", {"x264-params": "keyint=15:intra-refresh=1:scenecut=0"}, "", "mp4 ts"),
    ("libx264", "yuv420p", {"g": "12", "flags": "+ildct+ilme"}, "mov ts", ""),
    ("libx265", "yuv420p", {"x265-params": "keyint=16:log-level=none"}, "mp4 mkv ts", "hevc"),
    (
        "libx265",
        "yuv420p10le",
        {"x265-params": "keyint=16:open-gop=0:radl=2:min-keyint=16:scenecut=0:log-level=none"},
        "mp4",
        "",
    ),
    ("libvpx", "yuv420p", {"g": "20", "auto-alt-ref": "1", "lag-in-frames": "16"}, "webm ivf", ""),
    ("libvpx-vp9", "yuv420p", {"g": "20", "cpu-used": "5"}, "webm mp4", ""),
    ("libsvtav1", "yuv420p", {"g": "20", "preset": "12"}, "mp4 mkv", ""),
    ("mpeg2video", "yuv420p", SHORT_GOP_OPTIONS, "ts mkv mov mxf", "mpg avi m2v"),
    ("mpeg1video", "yuv420p", SHORT_GOP_OPTIONS, "", "mpg"),
    ("mpeg4", "yuv420p", SHORT_GOP_OPTIONS, "", "avi mp4 mkv ts"),
    ("msmpeg4", "yuv420p", {"g": "12"}, "", "avi"),
    ("wmv2", "yuv420p", {"g": "12"}, "", "wmv"),
    ("flv", "yuv420p", {"g": "12"}, "", "flv"),
    ("mjpeg", "yuvj420p", {}, "avi mov", ""),
    ("prores_ks", "yuv422p10le", {}, "mov", ""),
    ("ffv1", "yuv420p", {"g": "12"}, "mkv", ""),
    ("huffyuv", "yuv422p", {}, "avi", ""),
    ("utvideo", "yuv420p", {}, "avi", ""),
    ("v210", "yuv422p10le", {}, "mov", ""),
    ("jpeg2000", "yuv420p", {}, "mov", ""),
    ("rawvideo", "yuv420p", {}, "nut", ""),
    ("qtrle", "rgb24", {"g": "12"}, "", "mov"),
    ("gif", "rgb8", {}, "", "gif"),
    ("apng", "rgb24", {}, "", "apng"),
]
CODEC_CONTAINER_CASES = [
    pytest.param(
        codec, pix_fmt, options, suffix, suffix in skipping_suffixes.split(), id=f"{index}-{codec}-{suffix}"
    )
    for index, (codec, pix_fmt, options, skipping_suffixes, other_suffixes) in enumerate(ENCODINGS)
    for suffix in f"{skipping_suffixes} {other_suffixes}".split()
]
SAMPLE_PATHS = sorted([*SAMPLE_DATA_DIRECTORY.glob("formats/*"), *FAULT_PATHS]) or [SAMPLE_DATA_DIRECTORY]


MAX_COMPARED_FRAMES = 900  # Limits the run time: one sample file has 10,883 frames.


def compute_frame_checksum(frame):
    frame.colorspace = 6  # Use one color matrix, because our decoder assigns its own to untagged frames.
    return zlib.crc32(frame.to_ndarray(format="rgb24", width=192, height=108, threads=1).tobytes())


def compute_reference_checksums(path):
    """Decode `path` sequentially with PyAV, and return each video stream's frame checksums in order."""
    checksums_by_stream = {}
    with av.open(str(path)) as container:
        for packet in islice(container.demux(container.streams.video), MAX_COMPARED_FRAMES + 20):
            with suppress(av.FFmpegError):
                checksums_by_stream.setdefault(packet.stream.index, []).extend(
                    map(compute_frame_checksum, packet.decode())
                )
    return [checksums[:MAX_COMPARED_FRAMES] for checksums in checksums_by_stream.values()]


def assert_random_access_matches_sequential_decode(path, trial_count=6):
    """Assert that a full decode of `path` matches PyAV's, and that randomly selected frames match the full
    decode.

    Run `trial_count` trials of up to 3 frames, with 1 and with 3 decoder threads.
    """
    frame_source = open_media(MediaFile(path, 7200, 10**8, 2))
    sequential_checksums = {
        decoded_frame.frame_index: compute_frame_checksum(decoded_frame.frame)
        for decoded_frame in islice(frame_source.decode_frames(None), MAX_COMPARED_FRAMES)
    }
    reference_streams = compute_reference_checksums(path)
    assert list(sequential_checksums.values()) in [
        *reference_streams,
        [frame_checksum for stream in reference_streams for frame_checksum in stream],
    ]
    rng = np.random.default_rng(0)
    for thread_count in (1, 3):
        frame_source = open_media(MediaFile(path, 7200, 10**8, thread_count))
        for _ in range(trial_count):
            frame_indices = set(
                rng.integers(
                    min(sequential_checksums),
                    min(MAX_COMPARED_FRAMES, len(frame_source.frame_seconds)),
                    size=3,
                ).tolist()
            )
            expected_checksums = {
                frame_index: sequential_checksums[
                    max(
                        decoded_index
                        for decoded_index in sequential_checksums
                        if decoded_index <= frame_index
                    )
                ]
                for frame_index in frame_indices
            }
            assert {
                decoded_frame.frame_index: compute_frame_checksum(decoded_frame.frame)
                for decoded_frame in frame_source.decode_frames(frame_indices)
            } == expected_checksums


def create_moving_frames(frame_count):
    """Return `frame_count` numbered frames with a scrolling texture, so that the encoder uses inter-frame
    prediction.
    """
    texture = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(4, 0).repeat(8, 1)[:24]
    frames = create_indexed_frames(frame_count)
    for frame_index, frame in enumerate(frames):
        frames[frame_index] = np.concatenate([np.roll(texture, frame_index, 1), frame[24:]])
    return frames


@pytest.mark.parametrize("path", SAMPLE_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_random_access_matches_sequential_decode_on_sample_files(sample_data_directory, path):
    if "audio_only" in path.name or isinstance(open_media(MediaFile(path, 7200, 10**8)), Image.Image):
        assert path.parent.parent.name == "faults" or path.suffix == ".mp4"
    else:
        assert_random_access_matches_sequential_decode(
            path, trial_count=1 if path.parent.name == "formats" else 6
        )


@pytest.mark.parametrize(("codec", "pix_fmt", "options", "suffix", "can_skip_packets"), CODEC_CONTAINER_CASES)
def test_random_access_matches_sequential_decode_for_each_codec_and_container(
    tmp_path, monkeypatch, codec, pix_fmt, options, suffix, can_skip_packets
):
    tags = {"color_range": 2} if codec == "mjpeg" else {}
    path = write_video(
        tmp_path / f"a.{suffix}",
        create_moving_frames(100),
        codec=codec,
        pix_fmt=pix_fmt,
        options=options,
        tags=tags,
    )
    assert_random_access_matches_sequential_decode(path)

    per_frame_calls, original_function = [], track_decoder._update_display_matrix
    monkeypatch.setattr(
        track_decoder,
        "_update_display_matrix",
        lambda *arguments: per_frame_calls.append(1) or original_function(*arguments),
    )
    sampled_frames = sample_file(path, [(frame_index + 0.5) / 25 for frame_index in (37, 98)])
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == ([37, 98], [])
    assert sampled_frames.duration_seconds == pytest.approx(4, abs=0.05)
    assert not can_skip_packets or len(per_frame_calls) < 70


def write_video_with_decode_order_timestamps(path):
    """Write to `path` a video with timestamps in decode order, as `ffmpeg -i a.h264 -c copy` does."""

    def assign_decode_order_timestamps(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts - packets[0].dts if packet is not packets[0] else packet.dts
        packets[0].pts = packets[0].dts = 0
        return packets

    return edge_case_media.remux_video(
        write_video(path.with_stem("plain"), create_moving_frames(100), options=SHORT_GOP_OPTIONS),
        path,
        assign_decode_order_timestamps,
    )


@pytest.mark.parametrize(
    ("name", "create_video"),
    [
        ("a.avi", lambda path: edge_case_media.write_false_key_frame_video(path, 40)),
        ("a.flv", lambda path: edge_case_media.write_parameter_change_video(path, in_side_data=True)),
        ("a.mp4", lambda path: edge_case_media.write_parameter_change_video(path, in_side_data=False)),
        ("a.avi", edge_case_media.write_palette_video),
        ("a.mp4", write_video_with_decode_order_timestamps),
    ],
    ids=["false key frame", "side data", "parameters in band", "palette", "no times"],
)
def test_random_access_handles_key_frames_that_depend_on_earlier_packets(tmp_path, name, create_video):
    assert_random_access_matches_sequential_decode(path := create_video(tmp_path / name))
    sampled_frames = sample_file(path, [(frame_index + 0.5) / 25 for frame_index in (45, 62, 99)])
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == ([45, 62, 99], [])


def test_partial_decode_that_misses_a_frame_falls_back_to_full_decode(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", create_moving_frames(100), options=SHORT_GOP_OPTIONS)
    monkeypatch.setattr(
        "memorability_worker.media.demuxing.packet_index.Track.find_packet_ranges", lambda *_: [(0, 5)]
    )
    with pytest.raises(FullDecodeRequired):
        list(open_media(MediaFile(path, 60, 10**6)).decode_frames({50}))
    sampled_frames = sample_file(path, [50.5 / 25])
    assert (read_frame_indices(sampled_frames.frames[0]), sampled_frames.warnings) == ([50], [])
