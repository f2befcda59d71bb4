"""Tests of image decoding, with the formats and metadata that cameras and editors write."""

import io
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.conftest import REPOSITORY_ROOT, TIMEOUT_SECONDS
from tests.support.media import (
    assert_quadrant_colors,
    create_quadrant_frame,
    create_random_texture,
    get_decode_error_code,
    sample_file,
    write_video,
)

SRGB_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
SRGB_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def read_first_frame(path):
    """Assert that `path` decodes without warnings, and return its first sampled frame."""
    sampled_frames = sample_file(path)
    assert not sampled_frames.warnings
    return sampled_frames.frames[0][0]


def create_swapped_icc_profile():
    """Return an sRGB ICC profile with swapped red and blue primaries, so that ignoring it is detectable."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def save_heic(path, pixels, **options):
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(path, quality=95, **options)
    return path


def test_tiled_heic_is_fully_decoded_and_oriented(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    rotated_pixels = np.rot90(create_quadrant_frame(768, 512))
    assert_quadrant_colors(
        read_first_frame(save_heic(tmp_path / "a", rotated_pixels, exif=exif.tobytes(), tile_size=256))
    )


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("jpg", "RGB"), ("png", "RGBA"), ("png", "P"), ("tif", "RGB"), ("webp", "RGB"), ("heic", "RGB")],
)
def test_icc_profile_is_applied(tmp_path, suffix, mode):
    path, stored_pixels = tmp_path / f"a.{suffix}", np.ascontiguousarray(create_quadrant_frame()[..., ::-1])
    if suffix == "heic":
        save_heic(path, stored_pixels, icc_profile=create_swapped_icc_profile())
    else:
        image = Image.fromarray(stored_pixels).convert(mode, palette=Image.Palette.ADAPTIVE)
        image.save(
            path, icc_profile=create_swapped_icc_profile(), **({} if suffix == "tif" else {"quality": 95})
        )
    assert_quadrant_colors(read_first_frame(path))


def create_cmyk_icc_profile():
    """Return a CMYK ICC profile that maps every ink to black, with a Lab lookup table of 2 grid points per
    axis.
    """
    ramps, lookup_table = bytes(range(256)), bytes([255, 128, 128] + [0, 128, 128] * 15)
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    tag = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramps * 4 + lookup_table + ramps * 3
    header = struct.pack(">I4xI", 144 + len(tag), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(tag)) + tag


def test_cmyk_profile_is_applied_and_invalid_profile_is_ignored(tmp_path):
    cyan_image = Image.new("CMYK", (96, 64), (255, 0, 0, 0))
    cyan_image.save(tmp_path / "a.jpg", icc_profile=create_cmyk_icc_profile())
    cyan_image.save(tmp_path / "b.jpg", icc_profile=b"broken")
    assert read_first_frame(tmp_path / "a.jpg").max() < 8 and read_first_frame(tmp_path / "b.jpg")[
        0, 0
    ].tolist() == [0, 255, 255]


def test_display_p3_is_converted_according_to_color_tags(tmp_path):
    pixels = np.round(255 * ((create_quadrant_frame() / 255) ** 2.2 @ SRGB_TO_P3.T) ** (1 / 2.2)).astype(
        np.uint8
    )
    tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    assert_quadrant_colors(read_first_frame(save_heic(tmp_path / "a.heic", pixels, **tags)))


@pytest.mark.parametrize("suffix", ["avif", "heic", "png"])
def test_pq_image_is_tone_mapped(tmp_path, suffix):
    power = (203 * (create_quadrant_frame() / 255) ** 2.4 @ SRGB_TO_BT2020.T / 10_000) ** (2610 / 16384)
    signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    path, pixels = tmp_path / f"a.{suffix}", np.round(255 * signal).astype(np.uint8)
    if suffix == "avif":
        tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16, "color_range": 1}
        frames = [(65535 * signal).astype(np.uint16)]
        write_video(path, frames, codec="libsvtav1", pix_fmt="yuv420p10le", tags=tags, options={"crf": "5"})
    elif suffix == "heic":
        save_heic(path, pixels, color_primaries=9, transfer_characteristics=16, matrix_coefficients=9)
    else:
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 16, 0, 1]))
        Image.fromarray(pixels).save(path, pnginfo=chunks)
    assert_quadrant_colors(read_first_frame(path), 16)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [(np.float32, 1), (np.float32, 255), (np.uint16, 65535), (np.int32, 65535)]
)
def test_high_bit_depth_grayscale_is_scaled_to_8_bits(tmp_path, dtype, white_level):
    gray_pixels = create_quadrant_frame()[..., 0]
    Image.fromarray((gray_pixels / 255 * white_level).astype(dtype)).save(tmp_path / "a.tif")
    assert np.abs(read_first_frame(tmp_path / "a.tif")[..., 1].astype(int) - gray_pixels).max() <= 1


def test_float_rgb_in_unit_range_is_scaled_to_8_bits(tmp_path):
    pixels = (create_quadrant_frame() / 255).astype("<f4").tobytes()
    # TIFF tags: ImageWidth, ImageLength, BitsPerSample, Compression, PhotometricInterpretation (RGB),
    # StripOffsets, SamplesPerPixel, RowsPerStrip, StripByteCounts and SampleFormat (float).
    tags = [
        (256, 1, 96),
        (257, 1, 64),
        (258, 3, 8),
        (259, 1, 1),
        (262, 1, 2),
        (273, 1, 32),
        (277, 1, 3),
        (278, 1, 64),
        (279, 1, len(pixels)),
        (339, 3, 20),
    ]
    ifd_bytes = struct.pack("<H", len(tags)) + b"".join(
        struct.pack("<HHII", tag, 4, *count_and_value) for tag, *count_and_value in tags
    )
    (tmp_path / "a.tif").write_bytes(
        b"II*\0" + struct.pack("<7I", 32 + len(pixels), 32, 32, 32, 3, 3, 3) + pixels + ifd_bytes + bytes(4)
    )
    assert_quadrant_colors(read_first_frame(tmp_path / "a.tif"), 1)


@pytest.mark.parametrize(
    "malformed_tag", [struct.pack("<HHI4s", 282, 2, 3, b"72"), struct.pack("<HHII", 282, 10, 1, 38)]
)
def test_exif_orientation_is_applied_despite_tag_with_wrong_type(tmp_path, malformed_tag):
    exif = (
        b"Exif\0\0II*\0"
        + struct.pack("<IH", 8, 2)
        + struct.pack("<HHII", 274, 3, 1, 6)
        + malformed_tag
        + struct.pack("<Iii", 0, -1, 3)
    )
    Image.fromarray(np.rot90(create_quadrant_frame())).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert_quadrant_colors(read_first_frame(tmp_path / "a.jpg"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}], ids=str)
def test_jpeg_without_end_marker_decodes_but_truncated_jpeg_is_rejected(tmp_path, options):
    Image.fromarray(create_random_texture(0, 96)).save(buffer := io.BytesIO(), "JPEG", **options)
    (path := tmp_path / "a.jpg").write_bytes(jpeg_bytes := buffer.getvalue())
    expected_frame = read_first_frame(path)
    for trailer in (b"", b"\0\0\0 ftypisom\xff\xff\xa7" + bytes(99)):
        path.write_bytes(jpeg_bytes[:-2] + trailer)
        assert (read_first_frame(path) == expected_frame).all()
    for end_offset in [
        len(jpeg_bytes) * 2 // 3,
        *[jpeg_bytes.rfind(b"\xff\xd3")] * ("restart_marker_blocks" in options),
    ]:
        path.write_bytes(jpeg_bytes[:end_offset])
        assert get_decode_error_code(path) == "damaged_video"


def test_png_with_megabytes_of_metadata_decodes(tmp_path):
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<history/>" * 500_000, zip=True)
    Image.fromarray(create_quadrant_frame()).save(tmp_path / "a.png", pnginfo=chunks)
    assert_quadrant_colors(read_first_frame(tmp_path / "a.png"), 0)


def test_image_with_extreme_aspect_ratio_is_rejected(tmp_path):
    Image.new("1", (1, 200_000)).save(tmp_path / "a.png")
    assert get_decode_error_code(tmp_path / "a.png") == "resolution_too_high"


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_transparent_140_megapixel_image_decodes_in_under_1_gb_of_memory(tmp_path, format):
    image = Image.new("RGBA", (14_000, 10_000), (0, 0, 0, 0))
    image.paste((200, 30, 30, 255), (0, 0, 7000, 10_000))
    image.save(tmp_path / "a", format, compress_level=1, lossless=True, method=0, quality=0)
    script = (
        "import pathlib, re, sys; from tests.support.media import sample_file;"
        "row = sample_file(pathlib.Path(sys.argv[1])).frames[0][0][9];"
        "print(*row[9], *row[-9], re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    *channel_values, peak_kilobytes = map(
        int,
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path / "a"], cwd=REPOSITORY_ROOT, timeout=TIMEOUT_SECONDS
        ).split(),
    )
    assert channel_values == [200, 30, 30, 255, 255, 255] and peak_kilobytes < 900_000


def test_large_webp_preserves_colors_and_orientation_and_is_rejected_if_truncated(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    rotated_image = Image.fromarray(np.rot90(create_quadrant_frame(5100, 3400))[..., ::-1])
    rotated_image.save(
        path := tmp_path / "a.webp", method=0, exif=exif, icc_profile=create_swapped_icc_profile()
    )
    assert_quadrant_colors(read_first_frame(path))
    path.write_bytes(path.read_bytes()[:-5000])
    assert get_decode_error_code(path) == "damaged_video"
