"""Tests of device inference with seeded weights. Those marked `requires_cuda` need a CUDA GPU."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.seeded_weights import create_seeded_checkpoint
from benchmarks.synthetic_clips import create_clip
from memorability_core.errors import MemorabilityError
from memorability_core.features import MAIN_PART
from memorability_core.settings import Settings
from memorability_trainer.heads import finetune
from memorability_worker.media.decoding.sampled_frames import decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.pipeline import ExtractionPipeline
from memorability_worker.runtimes.devices import select_device
from memorability_worker.runtimes.network import NetworkDefinition
from memorability_worker.runtimes.precision import compute_min_cosine_similarity
from memorability_worker.runtimes.runtime import InferenceRuntime, LoadedNetwork
from memorability_worker.runtimes.torch_runner import TorchRunner
from tests.support.media import extract_whole_video

requires_cuda = pytest.mark.usefixtures("require_cuda_gpu")


@pytest.fixture
def require_cuda_gpu():
    """Skip the test if no CUDA GPU is available, or fail it if `REQUIRE_CUDA` is set."""
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("REQUIRE_CUDA") else pytest.skip)("needs a CUDA GPU")


@pytest.fixture
def runtime(tmp_path):
    return InferenceRuntime(Settings(cache_dir=tmp_path), lambda stage, seconds: None)


def load_torch_network(runtime, create_module):
    return runtime.load_torch_network(
        NetworkDefinition("test", create_module, lambda: None, lambda: None, batch_size=2)
    )


def test_unavailable_device_error_lists_usable_devices():
    with pytest.raises(MemorabilityError, match=r"no device cuda:99\. Usable: .*cpu"):
        select_device("cuda:99")


def test_queued_calls_are_batched_and_each_receives_its_rows(runtime):
    batch_sizes, release_event = [], threading.Event()

    def run_batch(batch):
        batch_sizes.append(len(batch))
        release_event.wait(60)
        return [batch * 2]

    network = LoadedNetwork(run_batch, batch_size=8)
    with ThreadPoolExecutor(5) as executor:
        futures = [
            executor.submit(runtime.run_inference, network, np.full((2, 1), index)) for index in range(5)
        ]
        deadline = time.monotonic() + 60
        while 2 * len(network.pending_requests) + sum(batch_sizes) < 10 and time.monotonic() < deadline:
            release_event.wait(0.01)
        release_event.set()
    assert [future.result()[0].tolist() for future in futures] == [[[2 * index]] * 2 for index in range(5)]
    assert len(batch_sizes) < 5


def test_out_of_memory_error_halves_batch_size(runtime):
    class MemoryLimitedModule(torch.nn.Module):
        def forward(self, x):
            if len(x) > 3:
                raise torch.OutOfMemoryError
            return (x + 1,)

    network = LoadedNetwork(TorchRunner(MemoryLimitedModule(), "cpu", True), batch_size=16)
    rows = np.arange(20)[:, None]
    assert runtime.run_inference(network, rows)[0].tolist() == (rows + 1).tolist()
    assert network.batch_size <= 3


def test_fp32_disables_tf32_and_restores_previous_setting():
    class PrecisionRecorder(torch.nn.Module):
        def forward(self, x):
            observed_precisions.append(torch.backends.cudnn.conv.fp32_precision)
            return (x,)

    observed_precisions, original_precision = [], torch.backends.cudnn.conv.fp32_precision
    TorchRunner(PrecisionRecorder(), "cpu", allow_reduced_precision=False)(np.ones((1, 1)))
    assert observed_precisions == ["ieee"]
    assert torch.backends.cudnn.conv.fp32_precision == original_precision == "tf32"


@requires_cuda
def test_fp32_convolution_on_cuda_matches_cpu():
    class Convolution(torch.nn.Conv2d):
        def forward(self, x):
            return (super().forward(x),)

    torch.manual_seed(0)
    module, batch = Convolution(256, 256, 3), torch.randn(8, 256, 32, 32).numpy()
    (expected,), (actual,) = (TorchRunner(module, device, False)(batch) for device in ("cpu", "cuda"))
    assert np.abs(actual - expected).max() < 5e-5  # With TF32, the error is about 1e-3.


@requires_cuda
def test_runtime_recovers_from_real_cuda_out_of_memory_error(runtime):
    class LargeAllocationModule(torch.nn.Module):
        def forward(self, x):
            bytes_per_row = torch.cuda.get_device_properties(0).total_memory // 5
            torch.empty(len(x) * bytes_per_row, dtype=torch.uint8, device=x.device)
            return (x.float() + 1,)

    network = load_torch_network(runtime, LargeAllocationModule)
    assert runtime.run_inference(network, np.arange(16)[:, None])[0][:, 0].tolist() == list(range(1, 17))
    assert network.batch_size <= 4
    torch.cuda.empty_cache()


@requires_cuda
def test_half_precision_is_disabled_after_overflow(runtime):
    layer = torch.nn.Linear(4, 4)
    torch.nn.init.constant_(layer.weight, 1000)

    class OverflowingModule(torch.nn.Sequential):
        def forward(self, x):
            return (super().forward(x.float()),)

    network = load_torch_network(runtime, lambda: OverflowingModule(layer))
    assert np.isfinite(runtime.run_inference(network, np.full((2, 4), 200, np.uint8))[0]).all()
    assert not network.runner.uses_fp16


@requires_cuda
@pytest.mark.parametrize("name", ["siglip2", "i3d", "tsn", "resnet101", "c3d"])
def test_half_precision_on_cuda_matches_fp32_on_cpu(name, tmp_path):
    pipeline = ExtractionPipeline(
        Settings(cache_dir=tmp_path, checkpoint=[create_seeded_checkpoint(name, tmp_path)])
    )
    extractor = pipeline.extractors.get_by_name(name)
    clip_path = create_clip(tmp_path, "h264", 0, seconds=2, size=(640, 360))
    (frames,) = decode_sampled_frames(MediaFile(clip_path, 60, 10**7), [extractor.sampling]).frames
    with torch.inference_mode():
        expected = extractor.load_module()(torch.from_numpy(extractor.prepare_inputs(frames)))[0].numpy()
    actual = extract_whole_video(pipeline, clip_path, [extractor])[name].parts[MAIN_PART]
    assert compute_min_cosine_similarity([actual], [expected]) >= 0.999
    assert pipeline.extractors.runtime.device == "cuda:0" and extractor.load_network().runner.uses_fp16
    pipeline.close()


@requires_cuda
def test_fine_tuning_on_cuda_learns_brightness(tmp_path):
    pipeline = ExtractionPipeline(
        Settings(cache_dir=tmp_path, checkpoint=[create_seeded_checkpoint("resnet101", tmp_path)])
    )
    rng = np.random.default_rng(0)
    labels = rng.uniform(0.3, 0.9, 240)
    videos = [(200 * label + rng.uniform(0, 50, (1, 224, 224, 3))).astype(np.uint8) for label in labels]
    network = finetune.fine_tune_network(
        pipeline.extractors, "frames_second5", videos[:200], labels[:200], finetune.Options(), 0
    )
    embeddings = np.concatenate(network.compute_embeddings(pipeline.extractors, videos[200:]))
    scores = network.output_layer.predict(embeddings)[:, 0]
    assert np.corrcoef(scores, labels[200:])[0, 1] > 0.8
    assert torch.cuda.max_memory_allocated() > 10**9
