"""Compare the feature extraction time with the baseline script's, in one process and excluding start-up."""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.baseline_script import extract_baseline_features
from benchmarks.seeded_weights import create_seeded_checkpoint
from benchmarks.synthetic_clips import ENCODERS, concatenate_clips, create_clip
from memorability.local.session import Session
from memorability.operations.doctor import describe_device
from memorability_core.bundles import BundleFiles
from memorability_core.features import MAIN_PART
from memorability_core.files.inputs import LocalInput
from memorability_core.results import Failure
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_worker.local import LocalWorker
from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import Sampling, Spread
from memorability_worker.runtimes.precision import compute_min_cosine_similarity

WORKLOAD_EXTRACTORS = {
    "default": ["siglip2"],
    "fast": ["siglip2_fast"],
    "action": ["i3d", "tsn", "resnet101"],
}
DISTINCT_CLIP_COUNT = 2


def create_input_clips(output_directory: Path, input_kind: str, clip_count: int) -> list[Path]:
    """Return the paths of `clip_count` clips with distinct hashes, so that none hits the feature cache.

    `input_kind` is a key of `ENCODERS`, or "long" for one ten-minute H.264 file regardless of `clip_count`.
    """
    codec = "h264" if input_kind == "long" else input_kind
    with ThreadPoolExecutor() as executor:
        source_paths = list(
            executor.map(lambda seed: create_clip(output_directory, codec, seed), range(DISTINCT_CLIP_COUNT))
        )
    if input_kind == "long":
        return [concatenate_clips(source_paths, 86, output_directory / "ten-minutes.mp4")]
    suffix = ENCODERS[codec][0]
    return [
        concatenate_clips(
            [source_paths[index % len(source_paths)]],
            1,
            output_directory / f"{input_kind}-copy-{index}.{suffix}",
        )
        for index in range(clip_count)
    ]


class ExtractionBenchmark:
    """Times one workload in the extraction pipeline and in the baseline script."""

    def __init__(self, settings: Settings, workload: str, use_seeded_weights: bool) -> None:
        self.stage_seconds: Counter[str] = Counter()
        self.session = Session(
            LocalWorker(settings, lambda stage, seconds: self.stage_seconds.update({stage: seconds}))
        )
        self.device = torch.device(self.session.worker.pipeline.extractors.runtime.device)
        self.extractors = [
            self.session.worker.pipeline.extractors.get_by_name(name)
            for name in WORKLOAD_EXTRACTORS[workload]
        ]
        self.bundle = (
            None
            if use_seeded_weights or workload == "action"
            else load_bundle(BundleFiles.from_name_or_path(workload))
        )
        # For both bundles, the baseline script runs SigLIP on three frames.
        self.baseline_models = {
            extractor.name: (
                extractor.load_module().to(self.device),
                extractor.sampling
                if workload == "action"
                else Sampling(Spread(3, 3), extractor.sampling.view),
                extractor.frames_per_stack,
            )
            for extractor in self.extractors
        }

    def time_pipeline(self, paths: list[Path], **explanation_options: Any) -> float:
        """Return the mean seconds per clip to extract and store the features of `paths`, from an empty store.

        The time includes scoring if a bundle is loaded. Raise `SystemExit` if any clip fails.
        """
        self.session.worker.store = type(self.session.worker.store)(
            Path(tempfile.mkdtemp(dir=self.session.worker.settings.data_dir))
        )
        self.stage_seconds.clear()
        local_inputs, start_time = [LocalInput(path.name, path) for path in paths], time.perf_counter()
        specs = [extractor.spec for extractor in self.extractors]
        outcomes = (
            self.session.score_inputs(local_inputs, self.bundle, **explanation_options)
            if self.bundle
            else self.session.worker.extract_inputs(local_inputs, specs)
        )
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Failure)]:
            raise SystemExit(str(failures[0]))
        return (time.perf_counter() - start_time) / len(paths)

    def time_baseline(self, paths: list[Path], stage_seconds: Counter[str]) -> float:
        """Return the baseline script's mean seconds per clip, and add stage times to `stage_seconds`."""
        start_time = time.perf_counter()
        for path in paths:
            extract_baseline_features(path, self.baseline_models, self.device, stage_seconds)
        return (time.perf_counter() - start_time) / len(paths)

    def compute_min_cosines(self, path: Path) -> tuple[float, float]:
        """Return the minimum cosine similarity of the pipeline's features to two fp32 references.

        The first runs the reference network on the pipeline's frames, the second on the baseline script's.
        """
        sampled_frames = decode_sampled_frames(
            MediaFile(path, 7200, 10**8), [extractor.sampling for extractor in self.extractors]
        )
        models = {
            extractor.name: (
                self.baseline_models[extractor.name][0],
                extractor.sampling,
                extractor.frames_per_stack,
            )
            for extractor in self.extractors
        }
        baseline_features = extract_baseline_features(path, models, self.device, Counter())
        pipeline_features, reference_features = [], []
        for extractor, frames in zip(self.extractors, sampled_frames.frames, strict=True):
            pipeline_features.append(extractor(frames)[MAIN_PART])
            with torch.inference_mode():
                batch = torch.from_numpy(extractor.prepare_inputs(frames)).to(self.device)
                reference_features.append(models[extractor.name][0](batch)[0].cpu().numpy())
        return (
            compute_min_cosine_similarity(pipeline_features, reference_features),
            compute_min_cosine_similarity(pipeline_features, list(baseline_features.values())),
        )


def time_cold_start(path: Path, settings: Settings) -> float:
    """Return the wall-clock seconds of a `memorability score` process, with the weights in the page cache."""
    with tempfile.TemporaryDirectory() as data_directory:
        options = ["--data-dir", data_directory, "--cache-dir", str(settings.cache_dir)]
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "memorability", "score", str(path), *options]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start_time


def measure_single_requests(benchmark: ExtractionBenchmark, path: Path, baseline_seconds: float) -> str:
    """Return as text each request type's median latency, and its ratio to `baseline_seconds`."""
    requests = {
        "from a cold command": lambda: time_cold_start(path, benchmark.session.worker.settings),
        "warm": lambda: benchmark.time_pipeline([path]),
        "with a timeline": lambda: benchmark.time_pipeline([path], timeline=True),
        "with a heat map": lambda: benchmark.time_pipeline([path], heatmap_seconds=3.0),
    }
    median_seconds = {name: median(request() for _ in range(3)) for name, request in requests.items()}
    return "; ".join(
        f"{name} {latency:.2f} s, or {latency / baseline_seconds:.2f} plain clips"
        for name, latency in median_seconds.items()
    )


def _format_stage_fractions(stage_seconds: Counter[str]) -> str:
    return ", ".join(
        f"{stage} {seconds / stage_seconds.total():.0%}" for stage, seconds in sorted(stage_seconds.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOAD_EXTRACTORS, default=list(WORKLOAD_EXTRACTORS))
    parser.add_argument("--inputs", nargs="+", choices=[*ENCODERS, "long"], default=[*ENCODERS, "long"])
    parser.add_argument("--clips", type=int, default=12)
    parser.add_argument(
        "--plain-clips", type=int, default=4, help="Number of clips for the sequential baseline script."
    )
    parser.add_argument("--seeded", action="store_true", help="Use seeded SigLIP weights, with no download.")
    parser.add_argument("--folder", type=Path, default=Settings().cache_dir / "benchmark")
    arguments = parser.parse_args()
    action_names = WORKLOAD_EXTRACTORS["action"] if "action" in arguments.work else []
    seeded_names = action_names + ["siglip2"] * arguments.seeded
    checkpoints = [create_seeded_checkpoint(name, arguments.folder) for name in seeded_names]
    print(f"{describe_device(Settings())}; Python {platform.python_version()}; torch {torch.__version__}")
    print(
        "| work | input | device | plain s/clip | ours s/clip | ratio | plain stages | our stages | cosine |"
    )
    baseline_runs: dict[str, tuple[float, Counter[str]]] = {}
    single_request_lines = []
    for workload in arguments.work:
        with tempfile.TemporaryDirectory() as data_directory:
            settings = Settings(
                data_dir=Path(data_directory),
                cache_dir=arguments.folder,
                checkpoint=checkpoints,
                store_url=None,
            )
            benchmark = ExtractionBenchmark(settings, workload, arguments.seeded)
            warm_up_paths = create_input_clips(
                arguments.folder, "vp8", benchmark.session.worker.pipeline.concurrency
            )
            benchmark.time_pipeline(warm_up_paths[: arguments.clips])
            cosines = " / ".join(
                f"{cosine:.4f}" for cosine in benchmark.compute_min_cosines(warm_up_paths[0])
            )
            device = (
                torch.cuda.get_device_name(benchmark.device)
                if benchmark.device.type == "cuda"
                else benchmark.device
            )
            runtime_description = " and ".join(
                sorted({extractor.warm_up_network() for extractor in benchmark.extractors})
            )
            for input_kind in arguments.inputs:
                if input_kind == "long" and workload == "action":
                    continue
                paths = create_input_clips(arguments.folder, input_kind, arguments.clips)
                # The long file's baseline takes minutes, and is the same for both bundles.
                if input_kind != "long" or input_kind not in baseline_runs:
                    baseline_stage_seconds: Counter[str] = Counter()
                    baseline_runs[input_kind] = (
                        benchmark.time_baseline(paths[: arguments.plain_clips], baseline_stage_seconds),
                        baseline_stage_seconds,
                    )
                baseline_seconds, baseline_stage_seconds = baseline_runs[input_kind]
                pipeline_seconds = benchmark.time_pipeline(paths)
                cells = [
                    workload,
                    f"{len(paths)} {input_kind}",
                    f"{device}, {runtime_description}",
                    f"{baseline_seconds:.3f}",
                    f"{pipeline_seconds:.3f}",
                    f"{baseline_seconds / pipeline_seconds:.1f}×",
                    _format_stage_fractions(baseline_stage_seconds),
                    _format_stage_fractions(benchmark.stage_seconds),
                    cosines,
                ]
                print(f"| {' | '.join(cells)} |", flush=True)
                if workload == "default" and benchmark.bundle and input_kind != "long":
                    summary = measure_single_requests(benchmark, paths[0], baseline_seconds)
                    single_request_lines.append(f"One {input_kind} clip: {summary}")
            benchmark.session.worker.close()
    print(*single_request_lines, sep="\n")


if __name__ == "__main__":
    main()
