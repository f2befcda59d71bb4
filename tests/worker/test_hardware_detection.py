"""Tests of CPU quota and GPU detection. GPUs are mocked, with the error messages that torch raises."""

import os
import threading

import pytest
import torch

from memorability.operations.doctor import run_diagnostics
from memorability_core.cpu_count import count_usable_cpus
from memorability_core.errors import MemorabilityError
from memorability_core.settings import Settings
from memorability_worker.runtimes import devices
from memorability_worker.runtimes.network import NetworkDefinition
from memorability_worker.runtimes.runtime import InferenceRuntime

CGROUP_V1_FILES = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroup_membership", "cgroup_files", "expected_cpu_count"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "10000000 100000\n"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 3),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/ab12", CGROUP_V1_FILES | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/", CGROUP_V1_FILES | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        (None, {}, 64),
    ],
)
def test_cgroup_quota_limits_cpu_count(
    tmp_path, monkeypatch, cgroup_membership, cgroup_files, expected_cpu_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    text_by_path = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    for name, text in (
        text_by_path | ({"proc/self/cgroup": cgroup_membership} if cgroup_membership else {})
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_usable_cpus(tmp_path) == expected_cpu_count


@pytest.fixture
def mock_nvidia_gpus(monkeypatch):
    """Return a function that mocks one GPU per compute capability, or an `error` from `torch.cuda.init`."""

    def patch_cuda(*capabilities, error=None):
        def initialize_cuda():
            if error:
                raise RuntimeError(error)

        monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])

    return patch_cuda


@pytest.mark.parametrize(
    ("capabilities", "error", "expected_message"),
    [
        (
            [],
            "The NVIDIA driver on your system is too old (found version 12040).",
            "older than CUDA 13.*Update",
        ),
        ([(7, 0)], None, "sm_70.*only for sm_75.*CUDA 12.6"),
        (
            [],
            "Found no NVIDIA driver on your system. Please check",
            "no NVIDIA driver on your system. Install",
        ),
    ],
)
def test_unusable_gpu_error_states_cause_and_fix(
    mock_nvidia_gpus, caplog, capabilities, error, expected_message
):
    mock_nvidia_gpus(*capabilities, error=error)
    assert devices.select_device("auto") == "cpu" and "The GPU stays idle" in caplog.text
    with pytest.raises(MemorabilityError, match=expected_message) as exc_info:
        devices.select_device("cuda")
    finding = next(run_diagnostics(Settings()))
    assert not finding.ok and finding.detail.partition(" Or choose")[0] in exc_info.value.message
    assert next(run_diagnostics(Settings(device="cpu"))).ok


def test_only_gpus_with_compiled_kernels_are_usable(mock_nvidia_gpus):
    mock_nvidia_gpus((6, 1), (8, 9), (9, 0), (10, 0), (12, 1))
    assert devices.detect_gpus("auto").usable_devices == ["cuda:1", "cuda:2", "cuda:4"]
    assert devices.select_device("auto") == devices.select_device("cuda") == "cuda:1"


def test_no_visible_gpu_falls_back_to_cpu_without_warning(mock_nvidia_gpus, caplog):
    mock_nvidia_gpus(error="No CUDA GPUs are available")
    assert devices.select_device("auto") == "cpu" and not caplog.text and next(run_diagnostics(Settings())).ok


def test_networks_are_loaded_and_run_on_one_thread():
    threads = []

    class ThreadRecorder(torch.nn.Module):
        def to(self, device):
            threads.append(threading.current_thread())
            return self

        def forward(self, rows):
            threads.append(threading.current_thread())
            return (rows,)

    runtime = InferenceRuntime(Settings(device="cpu"), lambda stage, seconds: None)
    for _ in range(2):
        network = runtime.load_torch_network(
            NetworkDefinition("test", ThreadRecorder, lambda: None, lambda: None, 1)
        )
        runtime.run_inference(network, torch.ones(3, 1).numpy())
    assert len(threads) == 8 and len(set(threads)) == 1
