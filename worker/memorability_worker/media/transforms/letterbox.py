"""Detects the active area of a frame that is padded with black or blurred letterbox bars.

Bars occur in opposite pairs and have a straight edge at the active area, which distinguishes them from dark
content such as a night sky. An object on a uniform background is distinguished by its empty corners, and by a
background that does not correlate with the object.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from memorability_core.array_type import Array

SEARCH_SIDE = 224  # Detection runs on the frame resized to this square. The thresholds below assume it.
MAX_BAR_FRACTION = 0.42  # Per bar. Widescreen video in a portrait frame has bars of 0.38.
MAX_BLACK_LEVEL, NOISE_LEVELS = 20, 6  # In 8-bit levels. Black is 16 if the color range is mistagged.
# The fraction of a bar's length along which its edge must be detected.
MIN_BLACK_EDGE_FRACTION, MIN_BLURRED_EDGE_FRACTION = 0.5, 0.2
FULL_EDGE_FRACTION = 0.95  # An edge detected along this fraction is accepted despite dark corners.
MAX_OVERLAY_FRACTION = 0.3  # The fraction of a bar that subtitles or a logo may cover.
# A smaller area with bars on all four sides is treated as an object on a black background.
MIN_WINDOWBOX_AREA_FRACTION = 0.4
MIN_BLURRED_BAR_LINES = 8
MAX_SECOND_DIFFERENCE = 4.0  # The second difference of adjacent pixels in a blurred bar, in levels.
MIN_BLURRED_BAR_STD = 0.6  # The deviation of a blurred bar from a uniform gradient, in levels.
MIN_BAR_CORRELATION = 0.85  # Between the blurred bars and the enlarged active area.
_EDGE_MARGIN_LINES = 1  # Scaling blurs an edge over this many lines on each side.
_FULL_SLICE = slice(0, SEARCH_SIDE)


class CropBox(NamedTuple):
    """A rectangle whose coordinates are fractions of the frame's width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    def crop_frame(self, rgb: Array) -> Array:
        """Return the region of `rgb`, of shape (height, width, 3), that lies inside this box."""
        height, width = rgb.shape[:2]
        top, left = int(self.top * height + 0.5), int(self.left * width + 0.5)
        bottom, right = int(self.bottom * height + 0.5), int(self.right * width + 0.5)
        return rgb[min(top, bottom - 1) : bottom, min(left, right - 1) : right]


def _find_black_bar_edge(non_black_fractions: Array) -> int:
    """Return the line index of the innermost edge that has only a black bar before it, or 0 if there is none.

    `non_black_fractions` has the fraction of non-black pixels in each line, from the frame border inward.
    """
    max_bar_lines = int(MAX_BAR_FRACTION * len(non_black_fractions))
    outer_fractions = non_black_fractions[:max_bar_lines]
    inner_fractions = non_black_fractions[2 : max_bar_lines + 2]
    cumulative_means = np.cumsum(outer_fractions) / np.arange(1, max_bar_lines + 1)
    is_bar = np.maximum(outer_fractions, cumulative_means) <= MAX_OVERLAY_FRACTION
    edge_indices = np.flatnonzero(is_bar & (inner_fractions - outer_fractions >= MIN_BLACK_EDGE_FRACTION))
    return int(edge_indices[-1]) + 1 if len(edge_indices) else 0


def _find_rows_between_black_bars(non_black_mask: Array) -> slice:
    """Return the slice of rows between the black bars in `non_black_mask`, or all rows if there are no bars.

    The bars are assumed to be symmetric where dark content hides one edge.
    """
    row_fractions = non_black_mask.mean(1)
    top_bar_lines = _find_black_bar_edge(row_fractions)
    bottom_bar_lines = _find_black_bar_edge(row_fractions[::-1])
    if max_bar_lines := max(top_bar_lines, bottom_bar_lines):
        overlay_fraction = max(row_fractions[:max_bar_lines].mean(), row_fractions[-max_bar_lines:].mean())
        if overlay_fraction <= MAX_OVERLAY_FRACTION:
            top_bar_lines = bottom_bar_lines = max_bar_lines
    if not (top_bar_lines and bottom_bar_lines):
        return _FULL_SLICE
    bottom_edge_index = len(non_black_mask) - bottom_bar_lines
    return slice(top_bar_lines + _EDGE_MARGIN_LINES, bottom_edge_index - _EDGE_MARGIN_LINES)


def _find_area_inside_black_bars(rgb: Array) -> tuple[slice, slice]:
    """Return the (rows, columns) slices of `rgb` inside its black bars, or full slices if it has none."""
    max_channel = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    if (black_level := np.median(max_channel[[0, 0, -1, -1], [0, -1, 0, -1]])) > MAX_BLACK_LEVEL:
        return _FULL_SLICE, _FULL_SLICE
    non_black_mask = max_channel > black_level + NOISE_LEVELS
    columns = _find_rows_between_black_bars(non_black_mask[_find_rows_between_black_bars(non_black_mask)].T)
    rows = _find_rows_between_black_bars(non_black_mask[:, columns])
    active_mask, corner_slices = non_black_mask[rows, columns], (slice(0, 4), slice(-4, None))
    # An active area has non-black corners, unlike an object on a black background.
    filled_corner_count = sum(
        active_mask[row_slice, column_slice].mean() > 0.5
        for row_slice in corner_slices
        for column_slice in corner_slices
    )
    if _FULL_SLICE in (rows, columns):
        edge_lines = active_mask[:, [0, -1]].T if rows == _FULL_SLICE else active_mask[[0, -1]]
        is_active_area = filled_corner_count >= 3 or edge_lines.mean(1).max() >= FULL_EDGE_FRACTION
    else:
        is_active_area = (
            filled_corner_count >= 3 and active_mask.size >= MIN_WINDOWBOX_AREA_FRACTION * non_black_mask.size
        )
    return (rows, columns) if is_active_area else (_FULL_SLICE, _FULL_SLICE)


def _compute_bar_correlation(rgb: Array, bar_lines: int) -> float:
    """Return the highest correlation of the top and bottom `bar_lines` rows of `rgb` with the active area.

    The active area is first enlarged or stretched to fill the frame, and blurred.
    """
    height, width = rgb.shape[:2]
    thumbnail_side, left_margin = 56, width * bar_lines / height
    thumbnail_bar_lines = max(1, (bar_lines - 2) * thumbnail_side // height)

    def extract_bar_pixels(left: float, top: float, blur_radius: int) -> Array:
        source_box = left, top, width - left, height - top
        thumbnail = Image.fromarray(rgb).resize(
            (thumbnail_side, thumbnail_side), Image.Resampling.BOX, source_box
        )
        blurred_pixels = np.asarray(thumbnail.filter(ImageFilter.GaussianBlur(blur_radius)), float)
        rows = blurred_pixels[np.r_[:thumbnail_bar_lines, -thumbnail_bar_lines:0]]
        return (rows - rows.mean((0, 1))).ravel()

    bar_pixels = extract_bar_pixels(0, 0, 0)
    candidates = [
        extract_bar_pixels(left, bar_lines, blur_radius)
        for left in (left_margin, 0)
        for blur_radius in (1, 4)
    ]
    return max(
        float(bar_pixels @ candidate / (np.linalg.norm(bar_pixels) * np.linalg.norm(candidate) + 1e-9))
        for candidate in candidates
    )


def _find_rows_between_blurred_bars(rgb: Array) -> slice:
    """Return the slice of rows between the blurred bars of `rgb`, or all rows if there are no bars."""
    max_bar_lines = int(MAX_BAR_FRACTION * len(rgb))
    # The green channel of the top and bottom strips, each ordered from the frame border inward.
    border_strips = np.stack([rgb[:max_bar_lines, :, 1], rgb[::-1][:max_bar_lines, :, 1]]).astype(np.float32)
    gradients = np.abs(border_strips[:, 2:] - border_strips[:, :-2])
    # For each strip and line, the pixels where a smooth gradient ends in a step edge.
    is_step_edge = np.pad(gradients[:, 2:] > 3 * gradients[:, :-2] + 3, [(0, 0), (3, 1), (0, 0)])
    detail_fractions = (np.abs(np.diff(border_strips, 2)) > MAX_SECOND_DIFFERENCE).mean((0, 2))
    is_blurred = np.cumsum(detail_fractions) / np.arange(1, max_bar_lines + 1) <= MAX_OVERLAY_FRACTION / 3
    edge_scores = (
        is_step_edge.mean(2).min(0)
        * np.roll(is_blurred, 3)
        * (np.arange(max_bar_lines) >= MIN_BLURRED_BAR_LINES)
    )
    if edge_scores[edge_index := int(edge_scores.argmax())] < MIN_BLURRED_EDGE_FRACTION:
        return _FULL_SLICE
    bars = border_strips[:, : edge_index - 1]
    centered_bars = bars - bars.mean(1, keepdims=True)
    bar_lines, corner_width = edge_index + _EDGE_MARGIN_LINES, rgb.shape[1] // 16
    edge_mask = is_step_edge[:, edge_index]
    corner_edge_fraction = min(edge_mask[:, :corner_width].mean(), edge_mask[:, -corner_width:].mean())
    has_bars = (
        corner_edge_fraction >= MIN_BLURRED_EDGE_FRACTION / 2
        and (centered_bars - centered_bars.mean(2, keepdims=True)).std() >= MIN_BLURRED_BAR_STD
        and _compute_bar_correlation(rgb, bar_lines) >= MIN_BAR_CORRELATION
    )
    return slice(bar_lines, len(rgb) - bar_lines) if has_bars else _FULL_SLICE


def detect_active_area(rgb: Array) -> CropBox:
    """Return the box inside the letterbox bars of `rgb`, or the full box if there are none.

    `rgb` is the frame resized to shape (`SEARCH_SIDE`, `SEARCH_SIDE`, 3).
    """
    rows, columns = _find_area_inside_black_bars(rgb)
    if rows == columns == _FULL_SLICE and (rows := _find_rows_between_blurred_bars(rgb)) == _FULL_SLICE:
        columns = _find_rows_between_blurred_bars(rgb.swapaxes(0, 1))
    return CropBox(
        *(coordinate / SEARCH_SIDE for coordinate in (columns.start, rows.start, columns.stop, rows.stop))
    )
