"""Generates and decodes synthetic videos for tests."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest

from memorability_core.errors import MemorabilityError
from memorability_core.files.input_file import InputFile
from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import At, Sampling, Spread, View
from memorability_worker.media.shots.timeline import decode_timeline

RED, GREEN, BLUE, YELLOW = (200, 30, 30), (30, 180, 60), (40, 60, 200), (220, 200, 40)


def create_quadrant_frame(width=96, height=64):
    """Return an RGB frame whose quadrants are red, green, blue and yellow, in row-major order."""
    frame = np.empty((height, width, 3), np.uint8)
    frame[: height // 2, : width // 2], frame[: height // 2, width // 2 :] = RED, GREEN
    frame[height // 2 :, : width // 2], frame[height // 2 :, width // 2 :] = BLUE, YELLOW
    return frame


def get_quadrant_colors(frame):
    """Return the center pixel of each quadrant of `frame` in row-major order, with shape (4, 3)."""
    height, width, _ = frame.shape
    return np.array([frame[y * height // 4, x * width // 4] for y in (1, 3) for x in (1, 3)], int)


def create_indexed_frames(frame_count):
    """Return `frame_count` RGB frames of 96×64 pixels that encode their index as 12 binary stripes."""
    bits = (np.arange(frame_count)[:, None] >> np.arange(12)) & 1
    return [
        np.broadcast_to(np.repeat(row * 255, 8)[None, :, None], (64, 96, 3)).astype(np.uint8) for row in bits
    ]


def read_frame_indices(frames):
    """Return the index that `create_indexed_frames` encoded in each of `frames`."""
    return [int(((frame[32, 4::8, 1] > 127) << np.arange(12)).sum()) for frame in frames]


def write_video(*args, **kwargs):
    """Call `encode_video` on a separate thread, and return the path of the video.

    When run as root, SVT-AV1 gives the calling thread real-time priority. Subprocesses of later tests would
    inherit it, and their busy-waiting threads would hang.
    """
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(encode_video, *args, **kwargs).result()


def encode_video(
    path, frames, fps=25, *, times=None, codec="libx264", pix_fmt="yuv420p", options=None, tags=None,
    prepare=None, muxer=None, matrix="ITU601",
):  # fmt: skip
    """Encode the RGB(A) arrays `frames` to `path`, at `fps` or at the timestamps `times`, and return `path`.

    `tags` sets codec context attributes, `prepare` is called with the stream before encoding, `options` and
    `muxer` are encoder and muxer options, and `matrix` is the default RGB-to-YUV matrix.
    """
    tags = tags or {}
    default_options = {"crf": "14", "preset": "veryfast"} if codec == "libx264" else {}
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, fps, default_options | (options or {}))
        stream.codec_context.pix_fmt = pix_fmt
        stream.codec_context.time_base = Fraction(1, 1000) if times is not None else Fraction(1, fps)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for frame_index, pixels in enumerate(frames):
            if frame_index == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            rgb_frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels),
                "rgb48le" if pixels.itemsize == 2 else "rgba" if pixels.shape[2] == 4 else "rgb24",
            )
            matrix = {1: "ITU709", 9: "BT2020"}.get(tags.get("colorspace"), matrix)
            frame = rgb_frame.reformat(
                format=pix_fmt, dst_colorspace=matrix, dst_color_range=tags.get("color_range", 1)
            )
            frame.pts = frame_index if times is None else round(1000 * times[frame_index])
            frame.time_base = stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_audio(path, has_cover_art=False):
    """Write one second of silent AAC audio to `path`, with cover art if `has_cover_art`."""
    with av.open(str(path), "w") as container:
        audio_stream = container.add_stream("aac", 8000, layout="mono")
        if has_cover_art:
            add_cover_art(container)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def add_cover_art(container, before_mux=lambda: None):
    """Add a white cover art stream to `container`, and return the result of `before_mux`.

    `before_mux` is called before the first packet is written, so it can add more streams.
    """
    cover_stream = container.add_stream("png", 1, width=256, height=256, pix_fmt="rgb24")
    cover_stream.disposition = av.stream.Disposition.attached_pic
    result = before_mux()
    container.mux(
        cover_stream.encode(av.VideoFrame.from_ndarray(np.full((256, 256, 3), 255, np.uint8)))
        + cover_stream.encode()
    )
    return result


def decode_all_frames(path, height=None):
    """Return (RGB frames, frame rate) of `path`, decoded directly with PyAV and scaled to `height`."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        size_options = (
            {
                "width": 2 * round(stream.codec_context.width * height / stream.codec_context.height / 2),
                "height": height,
            }
            if height
            else {}
        )
        frames = [
            frame.to_ndarray(format="rgb24", interpolation="BICUBIC", **size_options)
            for frame in container.decode(stream)
        ]
        return frames, stream.average_rate


def sample_file(path, times=None, view=None, thread_count=1):
    """Return the `SampledFrames` of `path` at `times` in seconds, or at three evenly spaced timestamps."""
    sampling = Sampling(At(tuple(times)) if times else Spread(3, 3), view or View("fit", 96))
    return decode_sampled_frames(MediaFile(path, 7200, 8192 * 4320, thread_count), [sampling])


def compute_window_ranges(path):
    """Return the (start, end) in seconds of each timeline window of `path`."""
    *timeline_windows, _ = decode_timeline(
        MediaFile(path, 7200, 10**7), [Sampling(Spread(3, 48), View("fit", 96))], []
    )
    return [(window.start_seconds, window.end_seconds) for window in timeline_windows]


def get_decode_error_code(path, **limits):
    """Return the code of the error that decoding `path` with `limits` raises.

    Assert that the error message does not contain the directory of `path`.
    """
    media = MediaFile(path, **{"max_duration_seconds": 7200, "max_pixels": 10**7} | limits)
    with pytest.raises(MemorabilityError) as exception_info:
        decode_sampled_frames(media, [Sampling(Spread(3, 3), View("squash", 32))])
    assert str(path.parent) not in exception_info.value.message
    return exception_info.value.code


def assert_quadrant_colors(frame, tolerance=6):
    """Assert that `frame` matches `create_quadrant_frame` in size and, within `tolerance`, in color."""
    assert frame.shape == (64, 96, 3)
    expected_colors = get_quadrant_colors(create_quadrant_frame())
    assert np.abs(get_quadrant_colors(frame) - expected_colors).max() <= tolerance


def create_random_texture(seed, side=64):
    """Return a `side` × `side` RGB frame with an 8×8 grid of random colors generated from `seed`."""
    cells = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return cells.repeat(side // 8, 0).repeat(side // 8, 1)


def write_static_clip(path, seed=0, seconds=1):
    """Write a video that repeats one random texture from `seed`, so that it needs only one forward pass."""
    return write_video(path, [create_random_texture(seed)] * round(10 * seconds), 10)


def write_video_with_audio(path, video_path, video_start_seconds=0, audio_start_seconds=0, tags=None):
    """Remux `video_path` to `path` with an audio stream and a start time for each stream, and return `path`.

    During second N of the video, the audio is a sine wave of `get_tone_frequency(N)` Hz.
    """
    with av.open(str(video_path)) as input_container, av.open(str(path), "w") as output_container:
        output_container.metadata.update(tags or {})
        video_stream = output_container.add_stream_from_template(
            input_container.streams.video[0], opaque=True
        )
        audio_stream = output_container.add_stream(
            "libopus" if path.suffix == ".webm" else "aac", 48000, layout="mono"
        )
        for packet in input_container.demux(video=0):
            if packet.size:
                timestamp_offset = round(video_start_seconds / packet.time_base)
                packet.pts += timestamp_offset
                packet.dts += timestamp_offset
                packet.stream = video_stream
                output_container.mux(packet)
        sample_times = np.arange(
            audio_start_seconds - video_start_seconds, input_container.duration / 1e6, 1 / 48000
        )
        waveform = 0.5 * np.sin(2 * np.pi * get_tone_frequency(np.floor(sample_times)) * sample_times)
        frame = av.AudioFrame.from_ndarray(waveform[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate = 48000
        frame.pts = round(48000 * audio_start_seconds)
        frame.time_base = Fraction(1, 48000)
        output_container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def get_tone_frequency(second):
    """Return the frequency in Hz that `write_video_with_audio` uses during `second` of the video."""
    return 1000 + 100 * second


def measure_tone_frequencies(path, times):
    """Return the dominant audio frequency of `path` in Hz at each of `times`, with a resolution of 20 Hz."""
    with av.open(str(path)) as container:
        waveform = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return [
        20 * int(np.abs(np.fft.rfft(waveform[round(48000 * timestamp) :][:2400])).argmax())
        for timestamp in times
    ]


def extract_whole_video(pipeline, path, extractors):
    """Return the features of the file at `path` by extractor name, bypassing the store."""
    with InputFile(path) as video:
        return dict(pipeline.extract_scopes(video, {"whole": extractors}))["whole"]
