"""Synthetic inputs for comparing a network's precisions, so that the package needs no image files."""

import numpy as np
from PIL import Image, ImageDraw

from memorability_core.array_type import Array

PROBE_CAPTIONS = [
    "a dog runs along the beach",
    "Two people in raincoats unload crates of fish from a small boat at dawn, while gulls circle above them.",
    "logo",
]


def create_probe_frames(frame_size: int, frames_per_scene: int) -> Array:
    """Return uint8 frames of shape (3 * `frames_per_scene`, `frame_size`, `frame_size`, 3).

    They pan across three scenes: a noise texture, a darkened copy of it, and shapes on a white background.
    """
    rng, canvas_size = np.random.default_rng(0), (frame_size + frames_per_scene, frame_size)
    noise_images = [
        Image.fromarray(rng.integers(0, 256, (resolution, resolution, 3), np.uint8))
        for resolution in (3, 12, 60)
    ]
    texture = np.average(
        [image.resize(canvas_size, Image.Resampling.BICUBIC) for image in noise_images], 0, (6, 3, 1)
    )
    draw = ImageDraw.Draw(shapes_image := Image.new("RGB", canvas_size, "white"))
    draw.ellipse((frame_size // 8, frame_size // 8, frame_size // 2, frame_size // 2), "red", "black", 3)
    draw.rectangle((frame_size // 2, frame_size // 3, frame_size - 10, frame_size - 30), "navy")
    draw.text((frame_size // 8, frame_size - 25), "A line of text", "black")
    scenes = [texture.astype(np.uint8), (texture / 6).astype(np.uint8), np.asarray(shapes_image)]
    return np.stack(
        [scene[:, offset : offset + frame_size] for scene in scenes for offset in range(frames_per_scene)]
    )
