"""Measure the throughput of a pool of decoder processes, in clips per second, on the CPU and on NVDEC."""

import multiprocessing
import time
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel

from benchmarks.extraction import create_input_clips
from memorability_core.cpu_count import CPU_COUNT
from memorability_core.settings import Settings

LAST_SAMPLED_FRAME_INDEX = 140  # The last of three frames sampled from a 168-frame clip.


def _decode_clip(task: tuple[Path, bool]) -> None:
    path, use_gpu = task
    hwaccel = HWAccel("cuda", allow_software_fallback=False) if use_gpu else None
    with av.open(str(path), hwaccel=hwaccel) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in zip(range(LAST_SAMPLED_FRAME_INDEX + 1), container.decode(video=0), strict=False):
            pass


def main() -> None:
    for codec in ("vp8", "h264"):
        paths = create_input_clips(Settings().cache_dir / "benchmark", codec, 3 * CPU_COUNT)
        for use_gpu in (False, True):
            label = f"{codec} on {'NVDEC' if use_gpu else 'the CPU'}"
            with multiprocessing.get_context("spawn").Pool(CPU_COUNT) as pool:
                try:
                    pool.map(_decode_clip, [(path, use_gpu) for path in paths[:CPU_COUNT]], 1)
                    start_time = time.perf_counter()
                    pool.map(_decode_clip, [(path, use_gpu) for path in paths], 1)
                    print(
                        f"{label}: {len(paths) / (time.perf_counter() - start_time):.1f} clips/s", flush=True
                    )
                except (av.FFmpegError, RuntimeError, NotImplementedError) as error:
                    print(f"{label}: not available ({error})", flush=True)


if __name__ == "__main__":
    main()
