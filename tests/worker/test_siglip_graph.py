"""Tests of custom SigLIP checkpoints in the OpenVINO graph that is built without torch."""

import json

import numpy as np
import pytest
import torch
from transformers import SiglipConfig, SiglipModel

from memorability_core.errors import MemorabilityError
from memorability_core.settings import Settings
from memorability_worker.extractors.cache import ExtractorCache
from tests.support.media import create_random_texture


def create_siglip_extractor(checkpoint_directory, dtype=torch.float32, vision_only=False, **config_overrides):
    """Save a small seeded SigLIP model to `checkpoint_directory`, and return an fp32 CPU extractor for it.

    `config_overrides` apply to the vision tower. With `vision_only`, the text tower is not saved.
    """
    small_config = {
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_attention_heads": 4,
        "num_hidden_layers": 9,
    }
    torch.manual_seed(0)
    model = SiglipModel(
        SiglipConfig(
            vision_config=small_config | config_overrides, text_config=small_config | {"vocab_size": 9}
        )
    )
    (model.vision_model if vision_only else model).to(dtype).save_pretrained(checkpoint_directory)
    return ExtractorCache(
        Settings(checkpoint=[f"siglip={checkpoint_directory}"], precision="fp32", device="cpu")
    ).get_by_name("siglip")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "patch_size": 32},
        {"vision_only": True, "hidden_act": "gelu", "layer_norm_eps": 0.01},
    ],
    ids=str,
)
def test_graph_outputs_match_transformers(tmp_path, options):
    siglip = create_siglip_extractor(tmp_path, **options)
    with torch.inference_mode():
        expected_outputs = siglip.load_module()(torch.from_numpy(frames := siglip.create_probe_batch()))
    for actual, expected in zip(siglip(frames).values(), expected_outputs, strict=True):
        assert np.abs(actual - expected.numpy()).max() < 1e-4


def test_parallel_inference_streams_preserve_input_order(tmp_path, monkeypatch):
    frames = np.stack([create_random_texture(seed, 224) for seed in range(7)])
    sequential_features = create_siglip_extractor(tmp_path / "one")(frames)
    monkeypatch.setattr("memorability_worker.runtimes.openvino_runner._STREAM_COUNT", 2)
    assert np.allclose(
        [*create_siglip_extractor(tmp_path / "two")(frames).values()],
        [*sequential_features.values()],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("config_overrides", "expected_message"),
    [
        ({"image_size": 384}, "224 pixels"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_hidden_layers": 2}, "SigLIP"),
    ],
)
def test_unsupported_architecture_is_rejected(tmp_path, config_overrides, expected_message):
    with pytest.raises(MemorabilityError, match=expected_message) as exc_info:
        create_siglip_extractor(tmp_path, **config_overrides).load_network()
    assert exc_info.value.code == "weights_invalid"


def test_missing_tensor_or_truncated_file_is_rejected_until_restored(tmp_path):
    siglip = create_siglip_extractor(tmp_path)
    config, weights = (tmp_path / "config.json").read_text(), (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 4}))
    with pytest.raises(MemorabilityError, match=r"layers\.9\."):
        siglip.load_network()
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").write_bytes(weights[:-100])
    with pytest.raises(MemorabilityError, match="not a safetensors file"):
        siglip.load_network()
    (tmp_path / "model.safetensors").write_bytes(weights)
    assert siglip.warm_up_network() == "OpenVINO fp32"
