"""Converts decoded frames and still images to resized RGB arrays in display orientation.

Frames are scaled before they are converted to RGB.
"""

import base64
import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import av
import av.filter
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_worker.media.frame_source import DecodedFrame
from memorability_worker.media.sampling import View
from memorability_worker.media.transforms.letterbox import SEARCH_SIDE, CropBox, detect_active_area
from memorability_worker.media.transforms.tone_mapping import ColorTags

_ACCURATE_SCALING_FLAGS = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_WHITE_LEVEL_16_BIT = 255 << 8  # FFmpeg bit-shifts YUV values to 16 bits, so white is not 65,535.


def _apply_center_crop(rgb: Array, view: View) -> Array:
    """Return the center square of `rgb` with side `view.crop_side` in the mode "crop", otherwise `rgb`."""
    if view.mode != "crop":
        return rgb
    top, left = (round((side - view.crop_side) / 2) for side in rgb.shape[:2])
    return rgb[top : top + view.crop_side, left : left + view.crop_side]


def _remove_letterbox_bars(render_frame: Callable[[View], Array], view: View) -> Array:
    """Return the frame resized for `view`, with any letterbox bars cropped.

    `render_frame` resizes the whole frame for a view. A frame with bars is rendered larger first, so that the
    active area needs no upscaling.
    """
    uncropped_view = replace(view, crop_bars=False)
    search_frame = render_frame(replace(uncropped_view, side=SEARCH_SIDE))
    if (active_area := detect_active_area(search_frame)) == CropBox():
        return search_frame if view.side == SEARCH_SIDE else render_frame(uncropped_view)
    retained_fraction = min(active_area.right - active_area.left, active_area.bottom - active_area.top)
    scale_factor = 1 + int(1 / retained_fraction)
    enlarged_frame = render_frame(replace(uncropped_view, side=scale_factor * view.side))
    return resize_image(Image.fromarray(active_area.crop_frame(enlarged_frame)), uncropped_view)


def resize_image(image: Image.Image, view: View) -> Array:
    """Return `image` resized and cropped as `view` specifies, as an array of shape (height, width, 3)."""
    if view.crop_bars:
        return _remove_letterbox_bars(partial(resize_image, image), view)
    resized_image = image.resize(view.compute_scaled_size(*image.size), Image.Resampling[view.filter])
    return _apply_center_crop(np.asarray(resized_image), view)


def to_jpeg(rgb: Array) -> bytes:
    """Return the uint8 array `rgb` encoded as a JPEG with quality 75."""
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=75)
    return buffer.getvalue()


def to_jpeg_data_uri(rgb: Array) -> str:
    """Return the uint8 array `rgb` as a JPEG in a base64 data URI."""
    return "data:image/jpeg;base64," + base64.b64encode(to_jpeg(rgb)).decode()


def composite_on_white(image: Image.Image) -> Image.Image:
    """Return the RGBA `image` composited on a white background, as RGB."""
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image.getchannel("A"))
    return background


def reformat_frame(
    scaler: VideoReformatter,
    frame: av.VideoFrame,
    size: tuple[int, int],
    pixel_format: str,
    interpolation: int,
) -> av.VideoFrame:
    """Return `frame` scaled to `size` (width, height) and converted to `pixel_format`.

    Raise `MemorabilityError` if FFmpeg does not support the conversion.
    """
    try:
        return scaler.reformat(frame, *size, pixel_format, interpolation=interpolation, threads=1)
    except av.FFmpegError as error:
        raise MemorabilityError(
            ErrorCode.UNSUPPORTED_CODEC,
            f"The video's color space is not supported (pixel format {frame.format.name}, "
            f"color space code {frame.colorspace}). Export the video as H.264.",
        ) from error


def _flatten_alpha(frame: av.VideoFrame) -> av.VideoFrame:
    """Return `frame` composited on white, as rgb24.

    This precedes scaling, which would blend the colors of transparent pixels into the edges.
    """
    size, interpolation = (frame.width, frame.height), Interpolation.BICUBIC | _ACCURATE_SCALING_FLAGS
    rgba = reformat_frame(VideoReformatter(), frame, size, "rgba", interpolation).to_ndarray()
    return av.VideoFrame.from_ndarray(np.asarray(composite_on_white(Image.fromarray(rgba))), "rgb24")


def create_filter_graph() -> av.filter.Graph:
    """Return an empty single-threaded FFmpeg filter graph."""
    graph = av.filter.Graph()
    graph.threads = 1  # The default is one thread per CPU core of the host.
    return graph


def _apply_filters(frame: av.VideoFrame, filters: list[tuple[str, str]]) -> av.VideoFrame:
    """Return `frame` after the FFmpeg `filters`, which are (name, arguments) pairs applied in order."""
    graph = create_filter_graph()
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}",
    )
    filter_nodes = [graph.add(*filter_spec) for filter_spec in filters]
    graph.link_nodes(source, *filter_nodes, graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def _compute_crop_rectangle(decoded_frame: DecodedFrame) -> tuple[int, int, int, int]:
    """Return the (width, height, left, top) in pixels of the displayed region of `decoded_frame`.

    A crop that leaves less than 2 pixels on a side is ignored.
    """
    (left, right, top, bottom), frame = decoded_frame.geometry.crop, decoded_frame.frame
    width, height = frame.width - left - right, frame.height - top - bottom
    return (frame.width, frame.height, 0, 0) if min(width, height) < 2 else (width, height, left, top)


def create_full_resolution_view(decoded_frame: DecodedFrame) -> View:
    """Return the view that keeps `decoded_frame` at its display resolution."""
    width, height, *_ = _compute_crop_rectangle(decoded_frame)
    # The sample aspect ratio is capped, so that an invalid value cannot produce a huge image.
    return View("fit", round(max(width * min(decoded_frame.geometry.sample_aspect_ratio, 4), height)))


class FrameConverter:
    """Converts decoded frames to RGB arrays, and caches one FFmpeg scaler per view."""

    def __init__(self) -> None:
        self._scalers: dict[View, VideoReformatter] = {}

    def __call__(self, decoded_frame: DecodedFrame, view: View) -> Array:
        """Return `decoded_frame` resized for `view`, as uint8 SDR RGB of shape (height, width, 3)."""
        if view.crop_bars:
            return _remove_letterbox_bars(partial(self, decoded_frame), view)
        _, frame, (_, sample_aspect_ratio, (a, b, c, d)) = decoded_frame
        color_tags, filters = ColorTags(frame.color_primaries, frame.color_trc), []
        width, height, left, top = _compute_crop_rectangle(decoded_frame)
        if (width, height) != (frame.width, frame.height):
            filters.append(("crop", f"{width}:{height}:{left}:{top}:exact=1"))
        if frame.interlaced_frame:
            # The two fields have different capture times. The top field alone has enough lines for any view.
            filters.append(("field", "top"))
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            frame = _flatten_alpha(frame)
        rgb = reformat_frame(
            self._scalers.setdefault(view, VideoReformatter()),
            _apply_filters(frame, filters) if filters else frame,
            view.compute_scaled_size(width * sample_aspect_ratio, height),
            "rgb48le" if color_tags.is_hdr_or_wide_gamut else "rgb24",
            Interpolation[view.filter] | _ACCURATE_SCALING_FLAGS,
        ).to_ndarray()
        x_scale, y_scale = (c, b) if abs(b) > abs(a) else (a, d)
        rgb = rgb.swapaxes(0, 1) if abs(b) > abs(a) else rgb
        rgb = _apply_center_crop(rgb[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1], view)
        return (
            color_tags.convert_to_sdr(np.minimum(rgb / _WHITE_LEVEL_16_BIT, 1))
            if color_tags.is_hdr_or_wide_gamut
            else np.ascontiguousarray(rgb)
        )
