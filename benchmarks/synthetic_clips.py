"""Synthetic clips whose decoding cost is similar to that of real video."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

ENCODERS = {
    "vp8": ("webm", "libvpx", {"b": "5M", "deadline": "realtime", "cpu-used": "8"}),
    "h264": ("mp4", "libx264", {"b": "5M", "preset": "veryfast"}),
}


def _generate_texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Return multi-scale RGB noise with more power at low spatial frequencies, as in a photograph."""
    layers = [
        weight
        * np.asarray(Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC), np.float32)
        for cell_size, weight in ((200, 0.55), (40, 0.27), (9, 0.12), (3, 0.06))
        for cells in [rng.integers(0, 256, (height // cell_size + 2, width // cell_size + 2, 3), np.uint8)]
    ]
    return np.sum(layers, 0).astype(np.uint8)


def _generate_panning_frames(seed: int, frame_count: int, width: int, height: int) -> Iterator[np.ndarray]:
    """Yield `frame_count` RGB frames of a panning background with a moving foreground rectangle."""
    rng = np.random.default_rng(seed)
    background = _generate_texture(rng, width + 3 * frame_count, height + frame_count)
    foreground = _generate_texture(rng, width // 4, height // 2)
    for frame_index in range(frame_count):
        pan_offset = 3 * frame_index
        frame = background[frame_index : frame_index + height, pan_offset : pan_offset + width].copy()
        left = width // 8 + frame_index * (width // 2) // frame_count
        frame[height // 4 : height // 4 + height // 2, left : left + width // 4] = foreground
        yield frame


def create_clip(
    output_directory: Path,
    codec: str,
    seed: int,
    seconds: float = 7,
    size: tuple[int, int] = (1920, 1080),
    fps: int = 24,
) -> Path:
    """Encode a synthetic clip in `output_directory`, unless it already exists, and return its path.

    `codec` is a key of `ENCODERS`, and `size` is (width, height) in pixels.
    """
    suffix, encoder, options = ENCODERS[codec]
    path = output_directory / f"{codec}-{size[1]}p-{seconds:g}s-{seed}.{suffix}"
    if not path.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        with av.open(temporary_path := str(path.with_name(f".{path.name}")), "w") as container:
            stream = container.add_stream(encoder, fps, options)
            stream.codec_context.width, stream.codec_context.height = size
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.colorspace = 6  # BT.601, to which PyAV converts the frames.
            for frame in _generate_panning_frames(seed, round(seconds * fps), *size):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
        Path(temporary_path).rename(path)
    return path


def concatenate_clips(clip_paths: list[Path], clip_count: int, output_path: Path) -> Path:
    """Remux `clip_count` clips, cycling through `clip_paths`, into `output_path`, and return that path.

    An existing file is reused. The file name is stored as the title, so files with different names have
    different hashes.
    """
    if output_path.exists():
        return output_path
    with av.open(str(output_path), "w") as output_container:
        output_container.metadata["title"] = output_path.name
        output_stream, start_seconds = None, Fraction(0)
        for clip_path in itertools.islice(itertools.cycle(clip_paths), clip_count):
            with av.open(str(clip_path)) as input_container:
                input_stream = input_container.streams.video[0]
                output_stream = output_stream or output_container.add_stream_from_template(input_stream)
                timestamp_offset = int(start_seconds / input_stream.time_base)
                for packet in input_container.demux(input_stream):
                    if packet.size:
                        packet.pts += timestamp_offset
                        packet.dts += timestamp_offset
                        packet.stream = output_stream
                        output_container.mux(packet)
                start_seconds += Fraction(input_container.duration, av.time_base)
    return output_path
