"""Augments images with subtitles, watermarks or heavy compression, to which heads should be invariant."""

import io
import textwrap
from pathlib import Path
from random import Random

from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

_FRAME_SIZES = ((640, 360), (640, 360), (640, 480), (360, 640))
_FONT_NAMES = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSerif",
    "DejaVuSansMono-Bold",
    None,
)
# Natural sentences with varied sentiment, because SigLIP embeddings encode the text in an image.
_SUBTITLE_SENTENCES = Path(__file__).with_name("subtitles.txt").read_text("utf-8").splitlines()
_WATERMARK_WORDS = (
    "tv news studio media live stock clips channel video preview sample brand films daily plus hd 24 7"
)


def _load_random_font(rng: Random, size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if (name := rng.choice(_FONT_NAMES)) is None:
        return ImageFont.load_default(size)
    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _draw_subtitles(frame: Image.Image, rng: Random) -> Image.Image:
    font_size = frame.height * rng.uniform(0.04, 0.09) * min(1, frame.width / frame.height)
    characters_per_line = round(frame.width * rng.uniform(0.6, 0.9) / (0.55 * font_size))
    sentences = " ".join(rng.sample(_SUBTITLE_SENTENCES, rng.choice((1, 1, 1, 2))))
    text = textwrap.fill(sentences, characters_per_line, max_lines=2, placeholder="")
    text, font = text.upper() if rng.random() < 0.15 else text, _load_random_font(rng, font_size)
    position = (
        frame.width / 2,
        frame.height * rng.choice((0.96, 0.94, 0.92, 0.88, rng.uniform(0.2, 0.85))),
    )
    draw = ImageDraw.Draw(frame, "RGBA")
    if is_boxed := rng.random() < 0.35:
        left, top, right, bottom = draw.textbbox(position, text, font, "md", align="center")
        draw.rectangle((left - 6, top - 4, right + 6, bottom + 4), (0, 0, 0, rng.randint(130, 255)))
    color, outline_width = rng.choice(("white", "white", "white", "yellow")), rng.randint(1, 2)
    draw.text(
        position,
        text,
        color,
        font,
        "md",
        4,
        "center",
        stroke_width=0 if is_boxed else outline_width,
        stroke_fill=0,
    )
    return frame


def _draw_watermark(frame: Image.Image, rng: Random) -> Image.Image:
    is_central = rng.random() < 0.25
    font_size = min(frame.size) * rng.uniform(0.04, 0.1) * (1 + is_central)
    brand_name = rng.choice(("", " ")).join(rng.sample(_WATERMARK_WORDS.split(), rng.randint(1, 2)))
    text = rng.choice(
        (
            brand_name.upper(),
            brand_name.title(),
            f"@{brand_name}",
            f"© {brand_name.title()}",
            f"{brand_name}.com",
        )
    )
    is_left, is_top = rng.random() < 0.35, rng.random() < 0.5
    position = frame.width * (0.03 if is_left else 0.97), frame.height * (0.05 if is_top else 0.95)
    anchor = "mm" if is_central else "rl"[is_left] + "da"[is_top]
    position = (frame.width / 2, frame.height / 2) if is_central else position
    layer = Image.new("RGBA", frame.size, (255, 255, 255, 0))
    draw, font = ImageDraw.Draw(layer), _load_random_font(rng, font_size)
    if not is_central and rng.random() < 0.4:
        x0, y0, x1, y1 = draw.textbbox(position, text, font, anchor)
        badge_color = rng.choice(("red", "navy", "black", "orange", "teal", "purple"))
        draw.rounded_rectangle((x0 - 8, y0 - 8, x1 + 8, y1 + 8), rng.choice((0, 8, 30)), badge_color)
    draw.text(position, text, "white", font, anchor)
    opacity = rng.uniform(0.3, 0.6) if is_central else rng.uniform(0.5, 1)
    frame.paste(layer, mask=layer.getchannel("A").point(lambda alpha: int(alpha * opacity)))
    return frame


def _apply_compression(frame: Image.Image, rng: Random) -> Image.Image:
    """Return `frame` downscaled and re-encoded at low quality. WebP blurs detail as video codecs do."""
    scale, buffer = rng.uniform(0.4, 1), io.BytesIO()
    resized_frame = frame.resize((round(frame.width * scale), round(frame.height * scale)))
    resized_frame.save(buffer, rng.choice(("WEBP", "WEBP", "JPEG")), quality=rng.randint(5, 50))
    return Image.open(buffer).convert("RGB")


def augment_image(image: Image.Image, seed: int) -> Image.Image:
    """Return a resized and augmented copy of `image`, determined by `seed`.

    Consecutive seeds cycle through the augmentations, of which subtitles have the most variation.
    """
    rng = Random(seed)
    augmentations = (_draw_subtitles, _draw_watermark, _apply_compression, _draw_subtitles, _draw_watermark)
    return augmentations[seed % len(augmentations)](image.resize(rng.choice(_FRAME_SIZES)), rng)
