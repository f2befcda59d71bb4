"""109 color, texture and object descriptors, from the feature families of Haas et al. 2015 (PeerJ 3:e1390).

The values differ from the MediaEval organizers' features, whose implementation differs throughout.
"""

__lazy_modules__ = ["scipy"]

import numpy as np
from PIL import Image
from scipy import ndimage

from memorability_core.array_type import Array
from memorability_core.extras import require_extra
from memorability_core.settings import Settings
from memorability_worker.extractors.base import Extractor, deduplicate_consecutive_items
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.runtimes.runtime import InferenceRuntime

FRAME_SIZE = 128
_EPSILON = 1e-6
# Matsuda's harmonic templates: the center and width of each hue sector, in degrees.
_HARMONIC_TEMPLATES = (
    ((0, 18),),
    ((0, 94),),
    ((0, 18), (90, 79)),
    ((0, 18), (180, 18)),
    ((0, 180),),
    ((0, 94), (180, 18)),
    ((0, 94), (180, 94)),
)


def _compute_entropy(counts: Array) -> float:
    """Return the Shannon entropy of the histogram `counts`, in bits."""
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log2(probabilities)).sum())


def _compute_central_extent(weights: Array, fraction: float) -> float:
    """Return the relative length of the index range that holds the central `fraction` of `weights`."""
    cumulative_weights = np.cumsum(weights + _EPSILON)
    start_index, end_index = np.searchsorted(
        cumulative_weights / cumulative_weights[-1], [(1 - fraction) / 2, (1 + fraction) / 2]
    )
    return float((end_index - start_index + 1) / len(weights))


def _compute_angular_distance(degrees: Array) -> Array:
    """Return the magnitude of each angle difference in `degrees`, wrapped to the range 0 to 180."""
    return np.abs((degrees + 180) % 360 - 180)


def _compute_hue_features(hsv: Array) -> list[float]:
    """Return 13 statistics of the hue histogram of `hsv`, including its fit to each harmonic template."""
    saturated_hues = hsv[(hsv[..., 1] > 0.2) & (hsv[..., 2] > 0.15), 0]
    counts = np.histogram(saturated_hues, 36, (0, 1))[0]
    angles = np.arange(36) * 10 + 5
    present_hues, absent_hues = angles[counts > 0.1 * counts.max()], angles[counts < 0.01 * counts.max()]
    max_distances = [
        _compute_angular_distance(hues[:, None] - hues).max(initial=0) / 180
        for hues in (present_hues, absent_hues)
    ]
    offsets = angles[:, None] - angles
    template_masks = [
        np.any([_compute_angular_distance(offsets - center) <= width / 2 for center, width in sectors], 0)
        for sectors in _HARMONIC_TEMPLATES
    ]
    template_scores = [(mask @ counts).max() / max(1, len(saturated_hues)) for mask in template_masks]
    return [
        counts.argmax() / 36,
        counts.max() / FRAME_SIZE**2,
        len(present_hues),
        len(absent_hues),
        *max_distances,
        *template_scores,
    ]


def _compute_color_features(rgb: Array, hsv: Array) -> list[float]:
    """Return 35 color descriptors of a frame, given as `rgb` and `hsv` arrays in the range 0 to 1."""
    max_channel, min_channel, gray = rgb.max(2), rgb.min(2), rgb.mean(2)
    lightness = (max_channel + min_channel) / 2
    center = (slice(FRAME_SIZE // 3, 2 * FRAME_SIZE // 3),) * 2
    red_green, yellow_blue = rgb[..., 0] - rgb[..., 1], rgb[..., :2].mean(2) - rgb[..., 2]
    opponent_channels = np.stack([red_green, yellow_blue]).reshape(2, -1)
    rgb_histogram = np.histogramdd(rgb.reshape(-1, 3), 4, [(0, 1)] * 3)[0]
    return [
        *hsv.mean((0, 1)),
        *hsv.std((0, 1)),
        ((max_channel - min_channel) / (1 - np.abs(2 * lightness - 1) + _EPSILON)).mean(),
        lightness.mean(),
        *hsv[center].mean((0, 1)),
        lightness[center].mean(),
        np.hypot(*opponent_channels.std(1)) + 0.3 * np.hypot(*opponent_channels.mean(1)),
        _compute_entropy(rgb_histogram),
        *opponent_channels.mean(1),
        *opponent_channels.std(1),
        *_compute_hue_features(hsv),
        gray.mean(),
        np.exp(np.log(gray + 0.01).mean()),
        _compute_central_extent(np.histogram(gray, 256, (0, 1))[0], 0.98),
        gray.std(),
    ]


def _compute_wavelet_features(channel: Array) -> list[float]:
    """Return 5 Haar wavelet descriptors of `channel`.

    They are the mean detail at three scales, the sum of those, and the fraction of the finest detail that
    lies in the center (a measure of shallow depth of field).
    """
    details = []
    for _ in range(3):
        a, b, c, d = channel[::2, ::2], channel[::2, 1::2], channel[1::2, ::2], channel[1::2, 1::2]
        details.append(np.abs([a + b - c - d, a - b + c - d, a - b - c + d]).mean(0))
        channel = (a + b + c + d) / 4
    center_detail = details[0][FRAME_SIZE // 8 : 3 * FRAME_SIZE // 8, FRAME_SIZE // 8 : 3 * FRAME_SIZE // 8]
    means = [detail.mean() for detail in details]
    return [*means, sum(means), center_detail.sum() / (details[0].sum() + _EPSILON)]


def _compute_cooccurrence_features(channel: Array) -> list[float]:
    """Return the contrast, correlation, energy and homogeneity of horizontal pixel pairs in `channel`."""
    levels = np.minimum(channel * 16, 15).astype(int)
    left, right = levels[:, :-1].ravel(), levels[:, 1:].ravel()
    energy = ((np.bincount(16 * left + right) / len(left)) ** 2).sum()
    covariance = ((left - left.mean()) * (right - right.mean())).mean()
    correlation = covariance / (left.std() * right.std() + _EPSILON)
    return [((left - right) ** 2).mean(), correlation, energy, (1 / (1 + np.abs(left - right))).mean()]


def _compute_texture_features(rgb: Array, hsv: Array) -> list[float]:
    """Return 36 texture descriptors of a frame, given as `rgb` and `hsv` arrays in the range 0 to 1."""
    gray = rgb.mean(2)
    edges = np.abs(ndimage.laplace(gray))
    return [
        *(
            value
            for channel in hsv.transpose(2, 0, 1)
            for value in _compute_wavelet_features(channel) + _compute_cooccurrence_features(channel)
        ),
        (np.abs(np.fft.rfft2(gray)) > 2).mean(),
        (edges > 0.1).mean(),
        *(
            _compute_central_extent(edges.sum(0), fraction) * _compute_central_extent(edges.sum(1), fraction)
            for fraction in (0.96, 0.81)
        ),
        *(_compute_entropy(np.histogram(rgb[..., channel], 256, (0, 1))[0]) for channel in range(3)),
        *(np.abs(gray - np.flip(gray, axis)).mean() for axis in (0, 1)),
    ]


def _compute_object_features(image: Image.Image, hsv: Array) -> list[float]:
    """Return 38 descriptors of `image`, mostly of its five largest connected regions of one color."""
    # Set the method explicitly: it is part of the feature version, and Pillow's default varies by release.
    color_indices = np.asarray(image.quantize(6, Image.Quantize.MEDIANCUT, kmeans=3))
    region_labels = np.zeros(color_indices.shape, int)
    for color_index in np.unique(color_indices):
        labels = ndimage.label(color_indices == color_index)[0]
        region_labels += np.where(labels > 0, labels + region_labels.max(), 0)
    area_fractions = np.bincount(region_labels.ravel()) / FRAME_SIZE**2
    region_features, compactness = np.zeros((5, 6)), np.zeros(5)
    largest_labels = np.argsort(-area_fractions, kind="stable")[: min(5, len(area_fractions) - 1)]
    for index, region_label in enumerate(largest_labels):
        rows, columns = np.nonzero(region_labels == region_label)
        region_features[index] = [
            *hsv[rows, columns].mean(0),
            area_fractions[region_label],
            rows.mean() / FRAME_SIZE,
            columns.mean() / FRAME_SIZE,
        ]
        compactness[index] = len(rows) / ((np.ptp(rows) + 1) * (np.ptp(columns) + 1))
    contrast = np.abs(region_features[:, None, :3] - region_features[:, :3]).mean((0, 1))
    color_entropy = _compute_entropy(np.bincount(color_indices.ravel()))
    return [
        int((area_fractions > 0.01).sum()),
        color_entropy,
        *region_features.ravel(),
        *contrast,
        *compactness[:3],
    ]


def compute_aesthetic_features(frame: Array) -> Array:
    """Return the 109 float32 descriptors of `frame`, a uint8 RGB array of shape (128, 128, 3)."""
    image = Image.fromarray(frame)
    rgb, hsv = frame / 255, np.asarray(image.convert("HSV")) / 255
    return np.array(
        _compute_color_features(rgb, hsv)
        + _compute_texture_features(rgb, hsv)
        + _compute_object_features(image, hsv),
        np.float32,
    )


class AestheticExtractor(Extractor):
    """An extractor of the mean and median of the aesthetic descriptors over the sampled frames."""

    sampling = Sampling(Spread(8, 48, seconds_each=1), View("squash", FRAME_SIZE))

    def __init__(self, name: str, revision: int, settings: Settings, runtime: InferenceRuntime) -> None:
        require_extra("worker")
        super().__init__(name, revision, settings, runtime)

    def __call__(self, items: Array) -> dict[str, Array]:
        unique_frames, inverse_indices = deduplicate_consecutive_items(items)
        rows = np.stack([compute_aesthetic_features(frame) for frame in unique_frames])[inverse_indices]
        return {"mean": rows.mean(0, keepdims=True), "median": np.median(rows, 0, keepdims=True)}
