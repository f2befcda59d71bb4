"""The baseline script: decode every frame to RGB and run the reference fp32 network, one clip at a time."""

import time
from collections import Counter
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

from memorability_worker.media.sampling import Sampling
from memorability_worker.media.transforms.frame_converter import resize_image


def extract_baseline_features(
    path: Path,
    models: dict[str, tuple[torch.nn.Module, Sampling, int]],
    device: torch.device,
    stage_seconds: Counter[str],
) -> dict[str, np.ndarray]:
    """Return the features of the video at `path` by model name, and add each stage's time to `stage_seconds`.

    `models` maps each name to a network, its frame sampling, and the number of frames per network input (0
    for single frames).
    """
    start_time = time.perf_counter()
    with av.open(str(path)) as container:
        fps = float(container.streams.video[0].average_rate)
        duration_seconds = container.duration / av.time_base
        indices_by_model = {
            name: [int(timestamp * fps + 0.05) for timestamp in sampling.times(duration_seconds)]
            for name, (_, sampling, _) in models.items()
        }
        required_indices = {index for indices in indices_by_model.values() for index in indices}
        rgb_frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
        frames_by_index = {index: rgb for index, rgb in enumerate(rgb_frames) if index in required_indices}
    stage_seconds["decode"] += time.perf_counter() - start_time
    features = {}
    for name, (network, sampling, stack_size) in models.items():
        start_time = time.perf_counter()
        batch = np.stack(
            [
                resize_image(Image.fromarray(frames_by_index[index]), sampling.view)
                for index in indices_by_model[name]
            ]
        )
        stage_seconds["resize"] += time.perf_counter() - start_time
        start_time = time.perf_counter()
        with torch.inference_mode():
            network_inputs = torch.from_numpy(batch).to(device)
            if stack_size:
                network_inputs = network_inputs.unflatten(0, (-1, stack_size))
            features[name] = network(network_inputs)[0].cpu().numpy()
        stage_seconds["inference"] += time.perf_counter() - start_time
    return features
