"""Decodes still images, animated WebP and animated AVIF with Pillow."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import AvifImagePlugin, Image, ImageChops, PngImagePlugin, UnidentifiedImageError

from memorability_core.job_progress import report_progress
from memorability_worker.media.demuxing.container import open_container
from memorability_worker.media.frame_source import DecodedFrame, FrameSource
from memorability_worker.media.media_file import MediaFile, create_damaged_video_error
from memorability_worker.media.transforms.srgb import MAX_IMAGE_PIXELS, convert_to_srgb, to_uint8
from memorability_worker.media.transforms.tone_mapping import ColorTags

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_DRAFT_THRESHOLD_PIXELS = 12_000_000
_DEFAULT_FRAME_DURATION_MS = 100  # Browsers use this for frame durations of 10 ms or less.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_SEGMENT_MARKERS = {*range(0xC0, 0xC5), 0xDA, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
Image.MAX_IMAGE_PIXELS = None  # `MediaFile.validate_resolution` enforces the configured limit.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop metadata can be megabytes.


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    """Convert the block's decoding exceptions to `damaged_video` errors, except `UnidentifiedImageError`."""
    try:
        yield
    except UnidentifiedImageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise create_damaged_video_error("The image is corrupt or truncated.") from error


def _select_pillow_formats(header: bytes, thread_count: int) -> tuple[str, ...]:
    """Return the Pillow formats to try, and register the HEIF plugin if `header` has a HEIF brand."""
    if header[8:12] not in _HEIF_BRANDS:
        return _PILLOW_FORMATS
    from pillow_heif import register_heif_opener

    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=thread_count)
    return (*_PILLOW_FORMATS, "HEIF")


def open_image(media: MediaFile) -> Image.Image | FrameSource | None:
    """Return a still image as oriented sRGB, or an animated WebP or AVIF as a `FrameSource`.

    Return None if `media` must be opened with FFmpeg. Raise `MemorabilityError` if it is corrupt or exceeds a
    limit.
    """
    AvifImagePlugin.DEFAULT_MAX_THREADS = media.thread_count
    with media.open() as file:
        formats = _select_pillow_formats(header := file.read(1 << 16), media.thread_count)
        try:
            with _translate_decode_errors():
                image: Image.Image = Image.open(file, formats=formats)
                is_animated = image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
        except UnidentifiedImageError:
            return _decode_float_tiff(media) if header[:4] in (b"II*\0", b"MM\0*") else None
        if is_animated:
            return None if image.format == "PNG" else _open_animation(image, media)
        media.validate_resolution(*image.size, is_image=True)
        color_tags = _read_color_tags(image, header, media)
        if image.format == "WEBP" and image.width * image.height > MAX_IMAGE_PIXELS:
            return convert_to_srgb(_decode_large_webp(image, media), color_tags)
        with _translate_decode_errors():
            try:
                _load_image(image)
            except OSError:
                if image.format not in ("JPEG", "MPO"):
                    raise
                image = _decode_jpeg_without_end_marker(media)
        return convert_to_srgb(image, color_tags)


def _load_image(image: Image.Image) -> Image.Image:
    """Decode `image` in place and return it. A JPEG over `_DRAFT_THRESHOLD_PIXELS` is decoded downscaled."""
    if image.width * image.height > _DRAFT_THRESHOLD_PIXELS and image.format != "HEIF":
        image.draft(None, (1024, 1024))
    image.load()
    return image


def _decode_large_webp(lazy_image: Image.Image, media: MediaFile) -> Image.Image:
    """Decode the WebP `media` with FFmpeg, and downscale it to about `MAX_IMAGE_PIXELS`.

    `lazy_image` provides the size and metadata. Pillow would allocate four full-size buffers, and FFmpeg
    allocates one.
    """
    decoder = av.CodecContext.create("webp", "r")
    decoder.thread_count = 1
    with _translate_decode_errors():
        (frame,) = decoder.decode(av.Packet(media.read_bytes()))
    reduction_factor = math.ceil(math.sqrt(lazy_image.width * lazy_image.height / MAX_IMAGE_PIXELS))
    width, height = (math.ceil(side / reduction_factor) for side in lazy_image.size)
    reduced_frame = frame.reformat(width, height, "rgba", interpolation=Interpolation.AREA)
    image = Image.fromarray(reduced_frame.to_ndarray())
    image.info = lazy_image.info
    return image


def _decode_jpeg_without_end_marker(media: MediaFile) -> Image.Image:
    """Decode a JPEG that has no end-of-image marker, or raise `OSError` if its scan data is truncated.

    The data is complete if appending two different fill bytes gives identical pixels.
    """
    data, offset = media.read_bytes(), 2
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[0][1] in _JPEG_SEGMENT_MARKERS:
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    data = data[: marker.start()].rstrip(b"\xff") if marker else data

    def decode_with_padding(fill_byte: bytes) -> Image.Image:
        padding = b"".join(
            fill_byte * 64 + bytes([0xFF, marker_code]) for marker_code in (*range(0xD0, 0xD8), 0xD9)
        )
        return _load_image(Image.open(io.BytesIO(data + padding), formats=["JPEG"]))

    image = decode_with_padding(b"\0")
    if ImageChops.difference(image, decode_with_padding(b"\x5a")).getbbox(alpha_only=False):
        raise OSError("The JPEG scan data is truncated.")
    return image


def _read_color_tags(image: Image.Image, header: bytes, media: MediaFile) -> ColorTags:
    """Return the H.273 color tags of a HEIF, PNG or AVIF `image`, or unspecified tags if it has none.

    HDR images use the same tags as video. Pillow does not expose them, so they are read from the HEIF plugin,
    from the PNG `header` or with FFmpeg.
    """
    if nclx := image.info.get("nclx_profile"):
        return ColorTags(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "PNG" and (chunk := header.partition(b"IDAT")[0].partition(b"\0\0\0\4cICP")[2]):
        return ColorTags(*chunk[:2])
    if image.format == "AVIF" and b"nclx" in header:
        with open_container(media) as container:
            for stream in container.streams.video[:1]:
                return ColorTags(stream.codec_context.color_primaries, stream.codec_context.color_trc)
    return ColorTags()


def _decode_float_tiff(media: MediaFile) -> Image.Image | None:
    """Decode a floating-point RGB(A) TIFF with FFmpeg, or return None if `media` is not one.

    Pillow supports floating-point samples only in grayscale images.
    """
    decoder = av.CodecContext.create("tiff", "r")
    decoder.options = {"max_pixels": str(min(media.max_pixels, 2**31 - 1))}
    try:
        (frame,) = decoder.decode(av.Packet(media.read_bytes()))
    except av.FFmpegError:
        return None
    if not frame.format.name.startswith(("rgbf32", "rgbaf32")):
        return None
    samples = np.frombuffer(bytes(frame.planes[0]), ">f4" if frame.format.is_big_endian else "<f4")
    channel_count = len(frame.format.components)
    rows = samples.reshape(frame.height, -1)[:, : frame.width * channel_count]
    pixels = np.stack([to_uint8(row) for row in rows])
    image = Image.fromarray(pixels.reshape(frame.height, frame.width, channel_count))
    return convert_to_srgb(image, ColorTags())


def _load_frames_sequentially(image: Image.Image) -> Iterator[int]:
    """Load each frame of `image` in order and yield its index. Most frames depend on the preceding one."""
    for frame_index in range(getattr(image, "n_frames", 1)):
        with _translate_decode_errors():
            image.seek(frame_index)
            image.load()
        report_progress()
        yield frame_index


def _open_animation(animation: Image.Image, media: MediaFile) -> FrameSource:
    """Return a `FrameSource` for `animation`, after decoding it once to read the frame durations."""
    media.validate_resolution(*animation.size)
    start_times = [0.0]
    for frame_index in _load_frames_sequentially(animation):
        duration_ms = animation.info.get("duration", 0)
        duration_seconds = (duration_ms if duration_ms > 10 else _DEFAULT_FRAME_DURATION_MS) / 1000
        start_times.append(start_times[-1] + duration_seconds)
        media.validate_duration(start_times[-1], frame_index)

    def decode_frames(frame_indices: set[int] | None) -> Iterator[DecodedFrame]:
        data = bytearray(media.read_bytes())
        if animation.format == "WEBP":
            # Set the alpha flag. Without it, Pillow fills canvas areas that no frame covers with black.
            data[20] |= 0x10
        with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
            for frame_index in _load_frames_sequentially(image):
                if frame_indices is None or frame_index in frame_indices:
                    pixels = np.asarray(convert_to_srgb(image, ColorTags()))
                    yield DecodedFrame(frame_index, av.VideoFrame.from_ndarray(pixels, "rgb24"))

    is_placeholder = np.zeros(len(start_times) - 1, bool)
    return FrameSource(np.array(start_times[:-1]), start_times[-1], decode_frames, is_placeholder)
