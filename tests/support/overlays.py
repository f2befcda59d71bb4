"""Adds letterbox bars and overlays to frames, and generates title and logo cards.

The text and fonts differ from those of the trainer's augmentation.
"""

from pathlib import Path
from random import Random

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

SUBTITLE_LINES = [
    "I never thought it would end like this.",
    "Nobody told us where they went",
    "So, what happens next?",
    "This is a sample subtitle line",
    "We should have left an hour ago.",
    "And that is when everything changed.",
    "Hello, how are you today?",
    "The quick brown fox jumps over the lazy dog",
    "Please, don't leave me here!",
    "Mix it well and then add the rest.",
    "I can't believe you just said that.",
    "It was a long time before we spoke again",
]
TITLES = [
    "The End",
    "Chapter 2",
    "Summer Sale\n50% off",
    "Thanks for\nwatching",
    "Directed by",
    "Coming soon",
]
BRANDS = ["ACME", "Nimbus", "orbit", "Zeta Labs", "KORU", "fresco"]
WATERMARK_TEXTS = [*BRANDS, "WATERMARK", "© Example Corp", "Reels", "LOGO", "@someone", "DRAFT"]
BACKGROUND_COLORS = ["black", "white", "navy", "#c0392b", "#202428", "#f1c40f", "teal"]


def _load_font(size, name="cmss10"):
    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _compute_padded_size(frame, is_portrait):
    """Return the (width, height) of `frame` padded to 9:16 if `is_portrait`, and otherwise to 2.4:1."""
    height, width = frame.shape[:2]
    return (width, 2 * round(width * 8 / 9)) if is_portrait else (2 * round(height * 1.2), height)


def _paste_centered(background, frame):
    image = Image.fromarray(frame)
    background.paste(image, ((background.width - image.width) // 2, (background.height - image.height) // 2))
    return np.asarray(background)


def add_black_bars(frame, is_portrait=True):
    """Return `frame` padded with black bars, to 9:16 if `is_portrait` and otherwise to 2.4:1."""
    return _paste_centered(Image.new("RGB", _compute_padded_size(frame, is_portrait)), frame)


def add_blurred_bars(frame, is_portrait=True):
    """Return `frame` centered on an enlarged, blurred copy, of 9:16 if `is_portrait` and otherwise 2.4:1."""
    width, height = _compute_padded_size(frame, is_portrait)
    blurred_image = ImageOps.fit(Image.fromarray(frame), (width // 4, height // 4)).filter(
        ImageFilter.GaussianBlur(5)
    )
    return _paste_centered(blurred_image.resize((width, height)), frame)


def add_subtitles(frame, text_index=0):
    """Return `frame` with the entry `text_index` (cyclic) of `SUBTITLE_LINES` drawn at the bottom center."""
    image = Image.fromarray(frame)
    position, font = (image.width / 2, image.height * 0.93), _load_font(min(image.size) / 13)
    ImageDraw.Draw(image).text(
        position,
        SUBTITLE_LINES[text_index % len(SUBTITLE_LINES)],
        "white",
        font,
        "ms",
        stroke_width=2,
        stroke_fill="black",
    )
    return np.asarray(image)


def add_watermark(frame, text_index=0):
    """Return `frame` with the entry `text_index` (cyclic) of `WATERMARK_TEXTS` drawn at the top right."""
    image = Image.fromarray(frame).convert("RGBA")
    layer, font_size = Image.new("RGBA", image.size, (255, 255, 255, 0)), min(image.size) / 12
    position, font = (image.width - font_size / 2, font_size / 2), _load_font(font_size, "STIXGeneralBol")
    ImageDraw.Draw(layer).text(
        position, WATERMARK_TEXTS[text_index % len(WATERMARK_TEXTS)], (255, 255, 255, 180), font, "ra"
    )
    return np.asarray(Image.alpha_composite(image, layer).convert("RGB"))


def _create_blank_card(rng):
    """Return a 640×360 image with a random background color, its `ImageDraw` and a contrasting text color."""
    background_color = rng.choice(BACKGROUND_COLORS)
    card = Image.new("RGB", (640, 360), background_color)
    return card, ImageDraw.Draw(card), "black" if background_color in ("white", "#f1c40f") else "white"


def create_title_card(seed):
    """Return a 640×360 RGB frame with a centered title on a uniform background, generated from `seed`."""
    card, draw, text_color = _create_blank_card(rng := Random(seed))
    font = _load_font(rng.randint(28, 80), rng.choice(["cmss10", "STIXGeneralBol", "DejaVuSans-Bold"]))
    draw.text((320, 180), rng.choice(TITLES), text_color, font, "mm", align="center")
    return np.asarray(card)


def create_logo_card(seed):
    """Return a 640×360 RGB frame with a polygon logo and usually a brand name, generated from `seed`."""
    card, draw, text_color = _create_blank_card(rng := Random(seed))
    radius, logo_color = rng.randint(40, 80), rng.choice(["orange", "#e74c3c", "#2ecc71", "#3498db"])
    draw.regular_polygon((320, 150, radius), rng.choice([3, 4, 6, 60]), fill=logo_color)
    draw.circle((320, 150), radius * rng.choice([0.01, 0.3]), text_color)
    if rng.random() < 0.85:
        draw.text((320, 280), rng.choice(BRANDS), text_color, _load_font(48, "DejaVuSans-Bold"), "mm")
    return np.asarray(card)
