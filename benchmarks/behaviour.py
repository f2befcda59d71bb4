"""Measure the robustness and consistency of the shipped models on a directory of unlabeled real clips."""

import argparse
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy.stats import spearmanr

from memorability import Result
from memorability.local.session import Session
from memorability_core.bundles import BundleFiles
from memorability_core.files.captions import read_captions
from memorability_core.files.inputs import LocalInput, collect_inputs
from memorability_core.files.name_matching import is_media_path, list_files_recursively
from memorability_core.results import TARGETS
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_worker.explanations import HEATMAP_GRID_SIZE, HEATMAP_VIEW, occlude_cells
from memorability_worker.local import LocalWorker
from memorability_worker.media.sampling import View
from tests.support import overlays
from tests.support.media import sample_file, write_video

TRIM_SECONDS = 0.2
OCCLUDED_CELL_COUNT = 5
CARD_COUNT = 40


def _decode_frames(path: Path, max_short_side: int | None, skip_seconds: float) -> Iterator[np.ndarray]:
    """Yield the RGB frames after `skip_seconds`, with a short side of at most `max_short_side` pixels."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        scale = (
            min(1, max_short_side / min(stream.codec_context.width, stream.codec_context.height))
            if max_short_side
            else 1
        )
        width, height = (
            2 * round(side * scale / 2) for side in (stream.codec_context.width, stream.codec_context.height)
        )
        for frame_index, frame in enumerate(container.decode(stream)):
            if frame_index >= round(skip_seconds * stream.average_rate):
                yield frame.to_ndarray(format="rgb24", width=width, height=height, interpolation="BICUBIC")


def reencode_clip(
    path: Path, output_directory: Path, max_short_side: int | None = None, skip_seconds: float = 0
) -> Path:
    """Re-encode `path` into `output_directory` at x264's default quality, and return the new file's path.

    `max_short_side` limits the resolution, and `skip_seconds` trims the start.
    """
    output_directory.mkdir(exist_ok=True)
    with av.open(str(path)) as container:
        average_rate = container.streams.video[0].average_rate
        fps = Fraction(average_rate.numerator, average_rate.denominator).limit_denominator(1001)
    frames = _decode_frames(path, max_short_side, skip_seconds)
    return write_video(
        output_directory / f"{path.stem}.mp4", frames, fps, options={"crf": "23"}, tags={"colorspace": 1}
    )


class BehaviorBenchmark:
    """Scores a set of clips, and prints one report for each `--parts` choice."""

    def __init__(
        self, session: Session, clip_paths: list[Path], temporary_directory: Path, captions_path: Path
    ) -> None:
        self._session = session
        self._clip_paths = clip_paths
        self._temporary_directory = temporary_directory
        self._captions_path = captions_path
        self._baseline_scores = self._compute_scores(clip_paths)

    def _compute_results(
        self, paths: list[Path], model: str = "default", captions_path: Path | None = None, **options
    ) -> list[Result]:
        """Score `paths` with the bundle `model`. `options` are passed to `Session.score_inputs`."""
        bundle = load_bundle(BundleFiles.from_name_or_path(model))
        local_inputs = collect_inputs(paths, captions_file=captions_path)
        return list(self._session.score_inputs(local_inputs, bundle, **options))

    def _compute_scores(self, paths: list[Path], **options) -> np.ndarray:
        """Return the scores of the inputs in `paths`, with shape (input count, target count)."""
        results = self._compute_results(paths, **options)
        return np.array([[getattr(result, target) for target in TARGETS] for result in results])

    def _print_comparison(
        self, label: str, scores: np.ndarray, baseline_scores: np.ndarray | None = None
    ) -> None:
        """Print the Spearman correlation and standardized difference of `scores` and `baseline_scores`.

        `baseline_scores` defaults to the scores of the unmodified clips.
        """
        baseline_scores = self._baseline_scores if baseline_scores is None else baseline_scores
        rhos = [spearmanr(*pair)[0] for pair in zip(baseline_scores.T, scores.T, strict=True)]
        shifts = (scores - baseline_scores) / baseline_scores.std(0)
        print(f"{label}: ρ {np.round(rhos, 3)}; in standard deviations, mean shift", end=" ")
        print(f"{shifts.mean(0).round(2)} and mean size {np.abs(shifts).mean(0).round(2)}", flush=True)

    def report_ranking(self) -> None:
        """Print the clips by short-term score, and the effects of adding captions and of the `fast` model."""
        for index in np.argsort(-self._baseline_scores[:, 0]):
            print(self._baseline_scores[index].round(3), self._clip_paths[index].name)
        percentiles = [
            [result.detail[target].percentile for target in TARGETS]
            for result in self._compute_results(self._clip_paths)
        ]
        print(f"Above the 90th percentile: {(np.array(percentiles, float) > 90).sum(0)}")
        print(f"Standard deviations, short- and long-term: {self._baseline_scores.std(0).round(4)}")
        self._print_comparison(
            "With a caption", self._compute_scores(self._clip_paths, captions_path=self._captions_path)
        )
        self._print_comparison("The fast model", self._compute_scores(self._clip_paths, model="fast"))

    def report_stability(self) -> None:
        """Print how the scores change when the clips are downscaled or trimmed."""
        for label, max_short_side, skip_seconds in (("At 360p", 360, 0), ("Trimmed", None, TRIM_SECONDS)):
            output_directory = self._temporary_directory / label
            paths = [
                reencode_clip(path, output_directory, max_short_side, skip_seconds)
                for path in self._clip_paths
            ]
            self._print_comparison(label, self._compute_scores(paths))

    def report_augmentations(self) -> None:
        """Print how letterbox bars, overlays and compression change the scores.

        Each test video consists of three frames of a clip. The baseline encodes the same frames unmodified.
        """
        clip_frames = [sample_file(path, view=View("fit", 640)).frames[0] for path in self._clip_paths]

        def score_variant(label: str, augment=lambda frame, clip_index: frame, crf: int = 23) -> np.ndarray:
            (variant_directory := self._temporary_directory / label).mkdir()
            for clip_index, frames in enumerate(clip_frames):
                even_sized_frames = frames[:, : frames.shape[1] // 2 * 2, : frames.shape[2] // 2 * 2]
                augmented_frames = [
                    augment(frame, clip_index) for frame in even_sized_frames for _ in range(12)
                ]
                variant_path = variant_directory / f"{clip_index:03}.mp4"
                write_video(variant_path, augmented_frames, 24, options={"crf": str(crf)})
            return self._compute_scores([variant_directory])

        baseline_scores = score_variant("Plain")
        augmentations = {
            "black_bars": lambda frame, clip_index: overlays.add_black_bars(frame, clip_index % 2),
            "blurred_bars": lambda frame, clip_index: overlays.add_blurred_bars(frame, clip_index % 2),
            "subtitles": overlays.add_subtitles,
            "watermark": overlays.add_watermark,
        }
        for label, augment in augmentations.items():
            self._print_comparison(label, score_variant(label, augment), baseline_scores)
        self._print_comparison("CRF 35", score_variant("Compressed", crf=35), baseline_scores)

    def report_screening(self) -> None:
        """Print how many matching captions, mismatched captions, title cards and logo cards are flagged."""
        captions = read_captions(self._captions_path)
        bundle = load_bundle(BundleFiles.from_name_or_path("default"))
        pairs = [
            LocalInput(name, path, texts[0]) for path in self._clip_paths for name, texts in captions.items()
        ]
        results = self._session.score_inputs(pairs, bundle)
        is_flagged = np.array(
            [any(warning.code == "caption_mismatch" for warning in result.warnings) for result in results]
        )
        is_matching_pair = np.array([pair.name == pair.path.name for pair in pairs])
        print(
            f"Captions flagged: {is_flagged[is_matching_pair].sum()} of {is_matching_pair.sum()} true ones,",
            end=" ",
        )
        print(f"{is_flagged[~is_matching_pair].sum()} of {(~is_matching_pair).sum()} of other clips")
        for label, create_card in (
            ("title_card", overlays.create_title_card),
            ("logo_card", overlays.create_logo_card),
        ):
            (card_directory := self._temporary_directory / label).mkdir()
            for seed in range(1000, 1000 + CARD_COUNT):
                Image.fromarray(create_card(seed)).save(card_directory / f"{seed}.png")
            flagged_count = sum(result.unfamiliar for result in self._compute_results([card_directory]))
            print(f"{label}: {flagged_count} of {CARD_COUNT} flagged")

    def report_timeline(self) -> None:
        """Print how far each clip's score is from the duration-weighted mean of its windows' scores."""
        score_differences, unfamiliar_flags = [], []
        for result in self._compute_results(self._clip_paths, timeline=True):
            windows = [window for window in result.timeline if window.short_term is not None]
            durations = [window.end_seconds - window.start_seconds for window in windows]
            score_differences.append(
                result.short_term - np.average([window.short_term for window in windows], weights=durations)
            )
            unfamiliar_flags += [window.unfamiliar for window in result.timeline]
        print(f"{sum(unfamiliar_flags)} of {len(unfamiliar_flags)} windows are blank or unfamiliar")
        absolute_differences = np.abs(score_differences)
        print(
            f"Score less its windows' mean: {absolute_differences.mean():.4f}, "
            f"at most {absolute_differences.max():.4f}"
        )

    def report_heatmap(self) -> None:
        """Print the score drop from occluding the highest-valued heat map cells, and from random cells."""
        rng, score_drops = np.random.default_rng(0), []
        results = self._compute_results(self._clip_paths, heatmap_seconds=0.3)
        for path, result in zip(self._clip_paths, results, strict=True):
            frame = sample_file(path, [0.3], HEATMAP_VIEW).frames[0][0]
            top_cells = np.argsort(-np.ravel(result.heatmap.short_term))[:OCCLUDED_CELL_COUNT]
            cell_sets = [
                [],
                top_cells,
                *(rng.choice(HEATMAP_GRID_SIZE**2, OCCLUDED_CELL_COUNT, replace=False) for _ in range(3)),
            ]
            image_paths = [self._temporary_directory / f"{index}.png" for index in range(len(cell_sets))]
            for image_path, cells in zip(image_paths, cell_sets, strict=True):
                Image.fromarray(occlude_cells(frame, cells)).save(image_path)
            unoccluded_score, top_score, *random_scores = self._compute_scores(image_paths)[:, 0]
            score_drops.append([unoccluded_score - top_score, unoccluded_score - np.mean(random_scores)])
        top_drops, random_drops = np.transpose(score_drops)
        print(
            f"Hiding the hottest cells costs {top_drops.mean():.4f}, random ones {random_drops.mean():.4f}; "
            f"the hottest cost more in {(top_drops > random_drops).sum()} of {len(top_drops)} clips"
        )


REPORTS_BY_PART = {
    "ranking": BehaviorBenchmark.report_ranking,
    "stability": BehaviorBenchmark.report_stability,
    "packaging": BehaviorBenchmark.report_augmentations,
    "screening": BehaviorBenchmark.report_screening,
    "timeline": BehaviorBenchmark.report_timeline,
    "heatmap": BehaviorBenchmark.report_heatmap,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--captions", type=Path, default=Path(__file__).with_name("clip_captions.tsv"))
    parser.add_argument("--parts", nargs="+", choices=REPORTS_BY_PART, default=list(REPORTS_BY_PART))
    arguments = parser.parse_args()
    with LocalWorker(Settings()) as worker, tempfile.TemporaryDirectory() as temporary_directory:
        session = Session(worker)
        clip_paths = [*filter(is_media_path, list_files_recursively(arguments.clips))]
        benchmark = BehaviorBenchmark(session, clip_paths, Path(temporary_directory), arguments.captions)
        for part in arguments.parts:
            REPORTS_BY_PART[part](benchmark)


if __name__ == "__main__":
    main()
