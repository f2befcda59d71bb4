"""Converts a decoded image to sRGB, applies its EXIF orientation and composites transparency on white."""

import io
import math
import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from memorability_core.array_type import Array
from memorability_worker.media.transforms.frame_converter import composite_on_white
from memorability_worker.media.transforms.tone_mapping import ColorTags

# Larger images are downscaled first. The HDR and wide-gamut limit is lower, because tone mapping needs many
# times the image's memory.
MAX_IMAGE_PIXELS, MAX_TONE_MAPPED_PIXELS = 16_000_000, 2_000_000
_STRIP_PIXELS = 2_000_000
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def convert_to_srgb(image: Image.Image, color_tags: ColorTags) -> Image.Image:
    """Return `image` as 8-bit sRGB, with its EXIF orientation applied and transparency composited on white.

    HDR or wide-gamut `color_tags` take precedence over the ICC profile. A large image is downscaled.
    """
    max_pixels = MAX_TONE_MAPPED_PIXELS if color_tags.is_hdr_or_wide_gamut else MAX_IMAGE_PIXELS
    reduced_image = _reduce_image(image, max_pixels)
    alpha = reduced_image.getchannel("A") if reduced_image.mode == "RGBA" else None
    if color_tags.is_hdr_or_wide_gamut:
        rgb = Image.fromarray(color_tags.convert_to_sdr(np.asarray(reduced_image.convert("RGB")) / 255))
    else:
        rgb = _apply_icc_profile(reduced_image, image.info.get("icc_profile"))
    if alpha:
        rgb.putalpha(alpha)
        rgb = composite_on_white(rgb)
    return _apply_exif_orientation(rgb, image)


def _reduce_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """Return `image` downscaled by an integer factor to about `max_pixels` or fewer.

    The result is 8-bit with no palette. It is built in strips, so that the full-size image is never copied.
    """
    reduction_factor = math.ceil(math.sqrt(image.width * image.height / max_pixels))
    strip_height = reduction_factor * max(1, _STRIP_PIXELS // (reduction_factor * image.width))
    white_level = _estimate_white_level(image)
    opaque_mode = (
        "L" if white_level or image.mode in ("1", "L") else "CMYK" if image.mode == "CMYK" else "RGB"
    )
    mode = "RGBA" if image.has_transparency_data and not white_level else opaque_mode
    reduced_image = Image.new(
        mode, (math.ceil(image.width / reduction_factor), math.ceil(image.height / reduction_factor))
    )
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if white_level:
            strip = Image.fromarray(to_uint8(np.asarray(strip) / white_level))
        reduced_image.paste(strip.convert(mode).reduce(reduction_factor), (0, top // reduction_factor))
    return reduced_image


def to_uint8(samples: Array) -> Array:
    """Return `samples` scaled from [0, 1] to uint8, with other values clipped and NaN set to 0."""
    return (255 * np.nan_to_num(samples).clip(0, 1)).round().astype(np.uint8)


def _estimate_white_level(image: Image.Image) -> int | None:
    """Return the sample value of white for a grayscale `image` of more than 8 bits, or None for other images.

    Float and 32-bit integer images declare no range, so it is estimated from the maximum value.
    """
    if image.mode not in ("F", "I"):
        return 65535 if image.mode.startswith("I;16") else None
    max_value = image.getextrema()[1]
    assert not isinstance(max_value, tuple)
    return next((level for level in (1, 255, 65535) if max_value <= 1.5 * level), 2**31 - 1)


def _apply_icc_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return `image` converted from the ICC `profile` to sRGB.

    A profile that is invalid or does not match the image's channels is ignored, as in image viewers.
    """
    if profile:
        with suppress(ImageCms.PyCMSError):
            source_image = (
                image.convert("L" if profile[16:20] == b"GRAY" else "RGB") if image.mode == "RGBA" else image
            )
            srgb_profile = ImageCms.createProfile("sRGB")
            if converted_image := ImageCms.profileToProfile(
                source_image, io.BytesIO(profile), srgb_profile, outputMode="RGB"
            ):
                return converted_image
    return image.convert("RGB")


def _apply_exif_orientation(rgb: Image.Image, original_image: Image.Image) -> Image.Image:
    """Return `rgb` transposed by the EXIF orientation of `original_image`, or unchanged if that is invalid.

    `ImageOps.exif_transpose` is unsuitable: it rewrites the EXIF data and fails on tags of unexpected types.
    """
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        orientation = original_image.getexif().get(ExifTags.Base.Orientation, 1)
        if (transpose_method := _TRANSPOSE_BY_ORIENTATION.get(orientation)) is not None:
            return rgb.transpose(transpose_method)
    return rgb
