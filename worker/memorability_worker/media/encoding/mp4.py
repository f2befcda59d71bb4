"""Encodes H.264 in MP4 with widely supported settings: yuv420p, BT.709 and limited range."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from PIL import Image

from memorability_core.store.base import translate_disk_errors
from memorability_worker.media.transforms.tone_mapping import BT709

_LIMITED_RANGE = 1


def create_centered_frame(image: Image.Image, size: tuple[int, int]) -> av.VideoFrame:
    """Return `image` centered on a black canvas of `size` (width, height), as a BT.709 yuv420p frame."""
    if image.size != size:
        canvas = Image.new("RGB", size)
        canvas.paste(image, (size[0] // 2 - image.width // 2, size[1] // 2 - image.height // 2))
        image = canvas
    return av.VideoFrame.from_image(image).reformat(
        format="yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE, threads=1
    )


@contextmanager
def open_mp4(
    output_path: Path,
    frame_rate: Fraction,
    size: tuple[int, int],
    x264_options: dict[str, str],
    thread_count: int,
) -> Iterator[tuple[OutputContainer, av.VideoStream]]:
    """Yield an MP4 container at `output_path` and its H.264 stream, and flush the encoder afterwards.

    `size` is (width, height) in pixels.
    """
    with (
        translate_disk_errors(),
        av.open(str(output_path), "w", "mp4", options={"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream(
            "libx264", frame_rate, x264_options, width=size[0], height=size[1], pix_fmt="yuv420p"
        )
        encoder = stream.codec_context
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
        encoder.color_range, encoder.thread_count = _LIMITED_RANGE, thread_count
        yield container, stream
        container.mux(stream.encode())
