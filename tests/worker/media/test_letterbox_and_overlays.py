"""Tests that only letterbox bars are cropped, and that overlays have little effect on the default model's
scores.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from memorability_core.results import TARGETS
from memorability_trainer.data.augmentation import augment_image
from memorability_worker.media.sampling import View
from memorability_worker.media.transforms.frame_converter import resize_image
from memorability_worker.media.transforms.letterbox import SEARCH_SIDE, CropBox, detect_active_area
from tests.support import overlays
from tests.support.media import sample_file, write_video

CROPPED_VIEW, UNCROPPED_VIEW = View("squash", 224, crop_bars=True), View("squash", 224)
RNG = np.random.default_rng(0)


def create_scene_frame(width=320, height=180, seed=0):
    """Return a (`height`, `width`, 3) uint8 frame of smooth random color regions with per-pixel noise."""
    rng = np.random.default_rng(seed)
    base_image = Image.fromarray(rng.integers(50, 220, (9, 16, 3), np.uint8)).resize((width, height))
    return (np.asarray(base_image) + rng.integers(0, 20, (height, width, 1))).astype(np.uint8)


def detect_crop_box(frame):
    """Return the active area of `frame` as a `CropBox`, in fractions of its width and height."""
    return detect_active_area(resize_image(Image.fromarray(frame), View("squash", SEARCH_SIDE)))


@given(st.integers(8, 300), st.integers(-4, 4), st.sampled_from([0, 16]), st.booleans())
def test_black_bars_of_any_thickness_are_detected(thickness, center_offset, black_level, has_horizontal_bars):
    top_thickness, bottom_thickness = thickness + center_offset, thickness - center_offset
    frame = np.pad(
        create_scene_frame(), [(top_thickness, bottom_thickness), (0, 0), (0, 0)], constant_values=black_level
    )
    box = detect_crop_box(frame if has_horizontal_bars else frame.swapaxes(0, 1))
    left, top, right, bottom = box if has_horizontal_bars else (box.top, box.left, box.bottom, box.right)
    assert (left, right) == (0, 1)
    # Bars of similar thickness are both cropped by the larger thickness.
    for cropped_fraction, bar_thickness in ((top, top_thickness), (1 - bottom, bottom_thickness)):
        assert (
            bar_thickness / len(frame) - 0.005
            <= cropped_fraction
            <= max(top_thickness, bottom_thickness) / len(frame) + 0.015
        )


def test_four_sided_border_and_bars_containing_subtitles_are_detected():
    bordered_frame = np.pad(create_scene_frame(), [(20, 20), (40, 40), (0, 0)])
    assert detect_crop_box(bordered_frame) == pytest.approx((0.1, 1 / 11, 0.9, 10 / 11), abs=0.015)
    subtitled_frame = overlays.add_subtitles(np.pad(create_scene_frame(), [(40, 40), (0, 0), (0, 0)]))
    assert detect_crop_box(subtitled_frame) == pytest.approx((0, 2 / 13, 1, 11 / 13), abs=0.015)


@pytest.mark.parametrize("add_bars", [overlays.add_black_bars, overlays.add_blurred_bars])
@pytest.mark.parametrize("is_portrait", [True, False])
def test_rotated_video_and_image_are_cropped_to_active_area(tmp_path, add_bars, is_portrait):
    frame = add_bars(create_scene_frame(), is_portrait)
    Image.fromarray(frame).save(tmp_path / "a.png")
    write_video(
        tmp_path / "a.mp4", [np.rot90(frame)] * 3, prepare=lambda stream: stream.set_display_rotation(-90)
    )
    for name in ("a.png", "a.mp4"):
        cropped_error, uncropped_error = (
            np.abs(
                sample_file(tmp_path / name, [0], view).frames[0][0].astype(int)
                - resize_image(Image.fromarray(create_scene_frame()), UNCROPPED_VIEW)
            )
            for view in (CROPPED_VIEW, UNCROPPED_VIEW)
        )
        assert cropped_error.mean() < uncropped_error.mean() / 3


def create_night_sky_frame():
    frame = (RNG.random((180, 320, 1)) < 0.003) * np.full(3, 255, np.uint8)
    frame[130:] = create_scene_frame()[130:] // 2
    return frame


def create_moon_frame():
    ImageDraw.Draw(image := Image.new("RGB", (320, 180))).circle((160, 90), 70, "ivory")
    return np.asarray(image)


def create_product_frame(background):
    """Return a frame with a centered, textured rectangle on `background`, a gray level or a broadcastable
    array.
    """
    image = Image.fromarray(np.broadcast_to(background, (180, 320, 3)).astype(np.uint8))
    image.paste(Image.fromarray(create_scene_frame(80, 140)), (120, 20))
    return np.asarray(image)


@pytest.mark.parametrize(
    "frame",
    [
        create_night_sky_frame(),
        create_moon_frame(),
        *map(create_product_frame, [0, 128, 255, np.linspace(120, 250, 180)[:, None, None]]),
        overlays.create_title_card(3),
    ],
    ids=["sky", "moon", "on black", "on grey", "on white", "on a gradient", "title"],
)
def test_frame_with_uniform_background_is_not_cropped(frame):
    assert detect_crop_box(frame) == CropBox()


def test_real_object_and_scene_photos_are_not_cropped(sample_data_directory):
    paths = [
        *sorted((sample_data_directory / "ominds" / "images").iterdir())[::4],
        *(sample_data_directory / "memcat" / "images").iterdir(),
    ]
    assert [
        path.name
        for path in paths
        if detect_crop_box(np.asarray(Image.open(path).convert("RGB"))) != CropBox()
    ] == []


def test_augmented_image_is_deterministic_and_differs_from_original():
    for index in range(15):
        augmented_image, repeated_image = (
            augment_image(Image.fromarray(create_scene_frame()), index) for _ in range(2)
        )
        assert (
            augmented_image.tobytes()
            == repeated_image.tobytes()
            != Image.fromarray(create_scene_frame()).resize(augmented_image.size).tobytes()
        )


def test_overlays_shift_scores_of_real_frames_within_tolerance(results_by_clip_path, score_paths, tmp_path):
    frames = [
        sample_file(path, [1], View("fit", 640)).frames[0][0] for path in list(results_by_clip_path)[::2]
    ]

    def score_transformed_frames(transform):
        for index, frame in enumerate(frames):
            Image.fromarray(transform(frame, index)).save(tmp_path / f"{index}.png")
        results = score_paths([tmp_path / f"{index}.png" for index in range(len(frames))])
        assert not any(result.unfamiliar for result in results)
        return np.array([[getattr(result, target) for target in TARGETS] for result in results])

    baseline_scores = score_transformed_frames(lambda frame, index: frame)
    for transform, max_standardized_shift in (
        (lambda frame, index: overlays.add_black_bars(frame, index % 2), 0.1),
        (lambda frame, index: overlays.add_blurred_bars(frame, index % 2), 0.3),
        (overlays.add_subtitles, 0.3),
        (overlays.add_watermark, 0.15),
    ):
        assert (
            np.abs(
                (score_transformed_frames(transform) - baseline_scores).mean(0) / baseline_scores.std(0)
            ).max()
            < max_standardized_shift
        )


def test_heatmap_is_zero_inside_letterbox_bars(score_paths, tmp_path):
    Image.fromarray(overlays.add_black_bars(create_scene_frame())).save(tmp_path / "a.png")
    score_drops = np.array(score_paths([tmp_path / "a.png"], heatmap_seconds=0)[0].heatmap.short_term)
    assert not score_drops[[0, -1]].any() and score_drops[2:4].all()
