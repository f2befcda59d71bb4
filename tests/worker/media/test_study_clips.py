"""Tests of study clips, the silent MP4 files that participants watch."""

import av
import numpy as np
import pytest
from PIL import Image

from memorability_worker.media.encoding.study_clip import write_study_clip
from memorability_worker.media.media_file import MediaFile
from tests.support.media import (
    assert_quadrant_colors,
    create_indexed_frames,
    create_quadrant_frame,
    decode_all_frames,
    read_frame_indices,
    write_video,
)


def encode_and_read_study_clip(source_path, output_path, seconds):
    """Encode `source_path` as a study clip of `seconds` at `output_path`, assert its format, and return its
    frames.
    """
    write_study_clip(MediaFile(source_path, 7200, 10**8), seconds, output_path)
    with av.open(str(output_path)) as container:
        (stream,) = container.streams
        stream_format = (
            stream.codec_context.name,
            stream.codec_context.pix_fmt,
            stream.codec_context.width,
            stream.codec_context.height,
        )
        assert stream_format == ("h264", "yuv420p", 640, 640) and container.duration == pytest.approx(
            seconds * 1e6
        )
    assert output_path.read_bytes().index(b"moov") < output_path.read_bytes().index(b"mdat")
    return decode_all_frames(output_path)[0]


def crop_letterbox_bars(frame):
    """Assert that the 640x640 `frame` has the letterbox bars of a 3:2 video, and return its active area at
    96x64.
    """
    assert frame[:100].max() < 8 and frame[-100:].max() < 8
    return np.asarray(Image.fromarray(frame[107:533]).resize((96, 64)))


def test_study_clip_of_image_preserves_colors_and_aspect_ratio(tmp_path):
    Image.fromarray(create_quadrant_frame()).save(tmp_path / "still.png")
    frames = encode_and_read_study_clip(tmp_path / "still.png", tmp_path / "out", 0.5)
    assert len(frames) == 15
    assert_quadrant_colors(crop_letterbox_bars(frames[-1]))


@pytest.mark.parametrize(
    ("seconds", "expected_last_indices"), [(0.3, [0, 0, 0, 1, 1, 1, 1, 1, 1]), (0.7, [3] * 6)]
)
def test_study_clip_preserves_timing_and_is_trimmed_or_padded_with_last_frame(
    tmp_path, seconds, expected_last_indices
):
    video_path = write_video(tmp_path / "a.mkv", create_indexed_frames(4), times=[0, 0.1, 0.4, 0.5])
    frame_indices = read_frame_indices(
        map(crop_letterbox_bars, encode_and_read_study_clip(video_path, tmp_path / "out", seconds))
    )
    assert (
        len(frame_indices) == round(30 * seconds)
        and frame_indices[-len(expected_last_indices) :] == expected_last_indices
    )


def test_study_clip_of_real_video_has_no_audio(sample_data_directory, tmp_path):
    with av.open(str(path := sample_data_directory / "clips" / "gopro_max-heromode.mp4")) as container:
        assert container.streams.audio
    assert np.std(encode_and_read_study_clip(path, tmp_path / "out", 1)[-1]) > 10
