"""Compare shot boundary detection with PySceneDetect's, on real clips concatenated at known times.

Usage: `./run benchmark shots CLIPS [--seed N]`
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image, ImageDraw

from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import At, Sampling, View
from memorability_worker.media.shots.timeline import decode_timeline

FPS, FRAME_SIZE, SHOT_SECONDS, TOLERANCE_SECONDS = 24, 256, 4, 0.25
# For each transition: the gray level that it fades through, or None, and its duration in seconds.
TRANSITIONS = {
    "cut": (None, 0),
    "fade through black": (0, 1),
    "fade through white": (255, 0.5),
    "dissolve of 0.5 s": (None, 0.5),
    "dissolve of 1 s": (None, 1),
    "dissolve of 2 s": (None, 2),
}
BoundaryDetector = Callable[[Path], list[float]]


def _create_media_file(path: Path) -> MediaFile:
    return MediaFile(path, 7200, 10**8)


def _decode_shot(path: Path) -> np.ndarray:
    """Return `SHOT_SECONDS` of frames from `path`. A shorter clip loops forward and backward."""
    duration_seconds = decode_sampled_frames(_create_media_file(path), []).duration_seconds
    times = tuple(
        duration_seconds - abs(frame_index / FPS % (2 * duration_seconds) - duration_seconds)
        for frame_index in range(SHOT_SECONDS * FPS)
    )
    return decode_sampled_frames(
        _create_media_file(path), [Sampling(At(times), View("squash", FRAME_SIZE))]
    ).frames[0]


def _generate_slide_shots() -> Iterator[np.ndarray]:
    """Yield the frames of ten static presentation slides that differ only in their titles."""
    for title in ("Our results", "Next steps", "Questions", "The budget", "Thank you") * 2:
        slide = Image.new("RGB", (FRAME_SIZE, FRAME_SIZE), "white")
        ImageDraw.Draw(slide).text((20, 20), title, "black", font_size=16)
        ImageDraw.Draw(slide).rectangle((20, 90, 236, 220), "navy")
        yield np.stack([np.asarray(slide)] * SHOT_SECONDS * FPS)


def _write_concatenated_shots(
    shots: list[np.ndarray], fade_level: int | None, transition_seconds: float, output_path: Path
) -> list[float]:
    """Encode `shots` to `output_path`, and return the midpoint of each transition in seconds.

    Each transition lasts `transition_seconds`, and is a fade through the gray level `fade_level`, or a
    dissolve if `fade_level` is None.
    """
    transition_frame_count, frames, midpoint_seconds = round(transition_seconds * FPS), list(shots[0]), []
    frame_midpoints = np.arange(transition_frame_count)[:, None, None, None] + 0.5
    fraction = frame_midpoints / max(transition_frame_count, 1)
    for shot in shots[1:]:
        midpoint_seconds.append((len(frames) - transition_frame_count / 2) / FPS)
        if transition_frame_count:
            outgoing, incoming = np.array(frames[-transition_frame_count:]), shot[:transition_frame_count]
            if fade_level is None:
                blended = outgoing * (1 - fraction) + incoming * fraction
            else:
                blended = fade_level + np.abs(2 * fraction - 1) * (
                    np.where(fraction < 0.5, outgoing, incoming) - float(fade_level)
                )
            frames[-transition_frame_count:] = blended.round().astype(np.uint8)
        frames += list(shot[transition_frame_count:])
    with av.open(str(output_path), "w") as container:
        stream = container.add_stream(
            "libx264", FPS, {"preset": "veryfast"}, width=FRAME_SIZE, height=FRAME_SIZE
        )
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            container.mux(stream.encode(frame))
    return midpoint_seconds


def _detect_timeline_boundaries(path: Path) -> list[float]:
    """Return the start of each shot after the first, in seconds, as the timeline detects it."""
    *windows, _ = decode_timeline(_create_media_file(path), [], [])
    return [
        next(shot_windows).start_seconds
        for _, shot_windows in groupby(windows, lambda window: window.shot_info.shot)
    ][1:]


def _create_detectors() -> dict[str, BoundaryDetector]:
    """Return the detectors by name, including PySceneDetect's if it is installed."""
    if not find_spec("scenedetect"):
        print("To compare with PySceneDetect, install `scenedetect`.")
        return {"ours": _detect_timeline_boundaries}
    import scenedetect as sd

    def create_scenedetect_detector(*detector_classes: type) -> BoundaryDetector:
        def detect_boundaries(path: Path) -> list[float]:
            manager = sd.SceneManager()
            for detector_class in detector_classes:
                manager.add_detector(detector_class())
            manager.detect_scenes(sd.open_video(str(path)))
            return [start.seconds for start, _ in manager.get_scene_list()[1:]]

        return detect_boundaries

    return {
        "ours": _detect_timeline_boundaries,
        "adaptive and threshold": create_scenedetect_detector(sd.AdaptiveDetector, sd.ThresholdDetector),
        "content and threshold": create_scenedetect_detector(sd.ContentDetector, sd.ThresholdDetector),
        "hash": create_scenedetect_detector(sd.HashDetector),
        "histogram": create_scenedetect_detector(sd.HistogramDetector),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--seed", type=int, default=1, help="Random seed for the order of the clips.")
    arguments = parser.parse_args()
    clip_paths, rng = sorted(arguments.clips.iterdir()), np.random.default_rng(arguments.seed)
    shots, detectors = [_decode_shot(clip_path) for clip_path in clip_paths], _create_detectors()
    cases = {
        name: ([shots[index] for index in rng.permutation(len(shots))], *transition)
        for name, transition in TRANSITIONS.items()
    }
    cases["slide"] = (list(_generate_slide_shots()), None, 0)
    false_positive_counts: dict[str, int] = defaultdict(int)
    with TemporaryDirectory() as temporary_directory:
        for name, (case_shots, fade_level, transition_seconds) in cases.items():
            midpoint_seconds = _write_concatenated_shots(
                case_shots, fade_level, transition_seconds, path := Path(temporary_directory, "joined.mp4")
            )
            for detector_name, detect_boundaries in detectors.items():
                is_match = (
                    np.abs(np.subtract.outer(detect_boundaries(path), midpoint_seconds))
                    <= transition_seconds / 2 + TOLERANCE_SECONDS
                )
                false_positive_counts[detector_name] += int((~is_match.any(1)).sum())
                print(f"{name}, {detector_name}: {is_match.any(0).sum()} of {len(midpoint_seconds)}")
    for detector_name, detect_boundaries in detectors.items():
        start_time = time.perf_counter()
        boundaries_by_clip = {
            clip_path.name: np.round(boundaries, 1).tolist()
            for clip_path in clip_paths
            if (boundaries := detect_boundaries(clip_path))
        }
        print(
            f"{detector_name}: {false_positive_counts[detector_name]} false in the joined clips; "
            f"in the clips themselves {boundaries_by_clip}"
        )
        print(f"{detector_name}: {time.perf_counter() - start_time:.1f} s for the clips")


if __name__ == "__main__":
    main()
