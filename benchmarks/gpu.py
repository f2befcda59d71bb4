"""Run the CUDA tests, then the extraction benchmark with synthetic clips and seeded weights.

Usage: `python benchmarks/gpu.py [EXTRACTION_ARGUMENTS]`. It needs no Redis, network, data or installation.
Without a GPU, it runs on the CPU with fewer clips and skips the NVDEC benchmark.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

REPOSITORY_ROOT = Path(__file__).parents[1]


def main() -> None:
    has_gpu = torch.cuda.is_available()
    import_paths = [
        str(REPOSITORY_ROOT / directory)
        for directory in (".", "core", "scorer", "services", "study", "trainer", "worker")
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*import_paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "HF_HUB_OFFLINE": "1",
    }
    if shutil.which("nvidia-smi"):  # Fail instead of skipping if torch cannot use the GPU.
        environment["REQUIRE_CUDA"] = "1"
    clip_count_options = (
        ["--clips", "200", "--plain-clips", "10"] if has_gpu else ["--clips", "3", "--plain-clips", "1"]
    )
    commands = [
        ["pytest", "-q", "tests/worker/test_device.py"],
        ["benchmarks.extraction", "--seeded", "--inputs", "vp8", "h264", *clip_count_options, *sys.argv[1:]],
        *[["benchmarks.nvdec"]] * has_gpu,
    ]
    exit_codes = [
        subprocess.call([sys.executable, "-m", *command], cwd=REPOSITORY_ROOT, env=environment)
        for command in commands
    ]
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
