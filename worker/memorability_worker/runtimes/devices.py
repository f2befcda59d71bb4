"""Detection of usable inference devices, with diagnostics for unusable GPUs.

Run as a module with a device setting as its argument, it prints the usable GPUs.
"""

__lazy_modules__ = ["torch"]

import logging
import platform
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.extras import install_extra

log = logging.getLogger(__name__)

CPU = "cpu"
_APPLE_SILICON_PLATFORM = "darwin", "arm64"
_CPU_FALLBACK_ADVICE = "Or choose the CPU with MEMORABILITY_DEVICE=cpu."
# PyPI has torch for Python 3.15 from 2.15 on, and 2.14 was the last release to be built for CUDA 12.
_OLDER_BUILD_ADVICE = (
    "run from source on Python 3.12 with torch 2.14 for CUDA 12.6, as docs/hardware.md describes"
)


@dataclass
class GpuDetectionResult:
    """The names of the usable GPUs, and a message for each problem that makes a GPU unusable."""

    usable_devices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Each message includes a fix.


def has_nvidia_gpu() -> bool:
    """Return whether an NVIDIA GPU is present, without importing torch, which takes seconds.

    WSL has nvidia-smi but no /dev/nvidiactl, so both are checked.
    """
    if Path("/dev/nvidiactl").exists():
        return True
    nvidia_smi_path = shutil.which("nvidia-smi")
    return bool(
        nvidia_smi_path
        and subprocess.run([nvidia_smi_path, "-L"], capture_output=True, check=False).returncode == 0
    )


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether code compiled for `architectures` runs on a GPU of compute `capability`.

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all later GPUs.
    Return True if `architectures` lists neither.
    """
    compiled_targets = [
        (code_type, (int(major), int(minor)))
        for code_type, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    ]
    return not compiled_targets or any(
        version <= capability and (code_type == "compute" or version[0] == capability[0])
        for code_type, version in compiled_targets
    )


def _detect_cuda_gpus() -> GpuDetectionResult:
    """Initialize CUDA, and return the usable CUDA devices and any build, driver or kernel problems."""
    if torch.version.cuda is None and torch.version.hip is None:
        return GpuDetectionResult(problems=["This build of torch has no CUDA. Install its default build."])
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "No CUDA GPUs are available" in str(error):  # CUDA_VISIBLE_DEVICES hides them.
            return GpuDetectionResult()
        cuda_major_version = str(torch.version.cuda).partition(".")[0]
        if re.search("too old|insufficient", str(error)):
            cause = f"The NVIDIA driver is older than CUDA {cuda_major_version}, which this torch needs."
            return GpuDetectionResult(problems=[f"{cause} Update the driver, or {_OLDER_BUILD_ADVICE}."])
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        return GpuDetectionResult(
            problems=[f"CUDA does not start: {cause}. Install a driver for CUDA {cuda_major_version}."]
        )
    gpus = GpuDetectionResult()
    for device_index in range(torch.cuda.device_count()):
        major, minor = capability = torch.cuda.get_device_capability(device_index)
        if _has_kernels(capability, architectures := torch.cuda.get_arch_list()):
            gpus.usable_devices.append(f"cuda:{device_index}")
        else:
            gpus.problems.append(
                f"cuda:{device_index}, {torch.cuda.get_device_name(device_index)}, is sm_{major}{minor}, "
                f"and this torch has kernels only for {', '.join(architectures)}. "
                f"Use one of those, or {_OLDER_BUILD_ADVICE}."
            )
    return gpus


def detect_gpus(device_setting: str) -> GpuDetectionResult:
    """Return the usable GPUs for `device_setting`, and any problems.

    Import torch only if `device_setting` names a GPU, or is "auto" on a machine that appears to have one.
    """
    is_nvidia = device_setting.startswith("cuda") or (device_setting == "auto" and has_nvidia_gpu())
    is_apple = device_setting == "mps" or (
        device_setting == "auto" and (sys.platform, platform.machine()) == _APPLE_SILICON_PLATFORM
    )
    if not is_nvidia and not is_apple:
        return GpuDetectionResult()
    if not install_extra("worker"):
        return GpuDetectionResult(
            problems=["A GPU needs torch. Install memorability with its `worker` extra."]
        )

    if is_apple:
        return GpuDetectionResult(["mps"] if torch.backends.mps.is_available() else [])
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same problems.
        return _detect_cuda_gpus()


def select_device(device_setting: str) -> str:
    """Return the first usable device that matches `device_setting`, or raise `MemorabilityError`.

    "auto" falls back to the CPU if no GPU is usable, and logs any GPU problems.
    """
    gpus = detect_gpus(device_setting)
    usable_devices = [*gpus.usable_devices, CPU]
    selected_device = next(
        (device for device in usable_devices if device_setting in ("auto", device, device.partition(":")[0])),
        None,
    )
    if selected_device is None:
        message = f"There is no device {device_setting}. Usable: {', '.join(usable_devices)}."
        raise MemorabilityError(ErrorCode.INVALID_SETTING, " ".join([message, *gpus.problems]))
    if selected_device == CPU and gpus.problems:
        log.warning("The GPU stays idle. %s", format_gpu_problems(gpus))
    return selected_device


def format_gpu_problems(gpus: GpuDetectionResult) -> str:
    """Return the problems in `gpus` as one message, followed by advice on how to select the CPU."""
    return " ".join([*gpus.problems, _CPU_FALLBACK_ADVICE])


if __name__ == "__main__":
    print(*detect_gpus(sys.argv[1]).usable_devices)
