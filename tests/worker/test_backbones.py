"""Tests of image backbones loaded by Hugging Face model name, and of extractor plugins."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image

import memorability
from memorability import MemorabilityError
from memorability_worker.extractors import load_extractor_class
from memorability_worker.networks.backbone import PooledBackbone
from memorability_worker.runtimes.precision import compute_min_cosine_similarity
from memorability_worker.weights.hub_snapshots import fetch_snapshot
from tests.support.media import create_random_texture
from tests.support.processes import Cluster
from tests.support.synthetic_datasets import create_recipe, create_synthetic_dataset, get_spearman

DINO_MODEL_NAME = "facebook/dinov2-small"


def compute_reference_embedding(name, image):
    """Return the (1, width) embedding of `image` from the model `name`, with timm's or transformers'
    preprocessing.
    """
    import timm
    from transformers import AutoImageProcessor, AutoModel

    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        return model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    output = AutoModel.from_pretrained(name)(
        **AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    )
    # The ViT checkpoint has no pooler weights, so transformers initializes them randomly.
    return output.last_hidden_state[:, 0] if "vit" in name else output.pooler_output.flatten(1)


@pytest.mark.parametrize(
    "name", [DINO_MODEL_NAME, "timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
)
def test_backbone_embedding_matches_reference_library_and_processor(name, tmp_path):
    (image := Image.fromarray(create_random_texture(1, 400)).resize((600, 400))).save(tmp_path / "a.png")
    with torch.inference_mode():
        expected = compute_reference_embedding(name, image).numpy()
    assert (
        compute_min_cosine_similarity([memorability.extract(tmp_path / "a.png", name)[name]], [expected])
        > 0.999
    )


def test_bundle_pins_backbone_commit_and_is_served_offline_from_cache(tmp_path, monkeypatch):
    dataset_directory, commit = (
        create_synthetic_dataset(tmp_path / "data", 16),
        fetch_snapshot(DINO_MODEL_NAME).name,
    )
    training = memorability.train(create_recipe(DINO_MODEL_NAME), dataset_directory, tmp_path / "dino")
    (spec,) = json.loads((training.path / "manifest.json").read_text())["features"]
    assert (spec["name"], spec["version"], len(commit)) == (
        DINO_MODEL_NAME,
        f"1-{commit}",
        40,
    ) and get_spearman(training) > 0.6
    assert (
        memorability.train(
            create_recipe(f"{DINO_MODEL_NAME}@{commit}"), dataset_directory, tmp_path / "b"
        ).predictions
        == training.predictions
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Cluster(tmp_path / "served", model=str(training.path)) as cluster:
        cluster.start_role("serve")
        cluster.wait_until_ready()
        result = cluster.run_job(dataset_directory / "clip0.mp4", timeline=True, heatmap=0)["result"]
    assert result["short_term"] == pytest.approx(
        memorability.score(dataset_directory / "clip0.mp4", model=training).short_term, abs=1e-3
    )
    assert result["timeline"] and result["heatmap"]


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        (f"{DINO_MODEL_NAME}@{'0' * 40}", "could not be downloaded"),
        ("../etc", "not a valid model name"),
        ("sentence-transformers/all-MiniLM-L6-v2", "no image processor"),
    ],
)
def test_invalid_or_non_image_model_name_is_rejected(tmp_path, name, expected_message):
    Image.fromarray(create_random_texture(0)).save(tmp_path / "a.png")
    with pytest.raises(MemorabilityError, match=expected_message):
        memorability.extract(tmp_path / "a.png", name)


@pytest.mark.parametrize(
    ("file_name", "config_overrides", "expected_message"),
    [
        (
            "config.json",
            {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.A"}},
            "never run",
        ),
        (
            "preprocessor_config.json",
            {"image_processor_type": "A", "auto_map": {"AutoImageProcessor": "own.A"}},
            "never run",
        ),
        ("config.json", {"_attn_implementation_internal": "someone/kernel"}, "never run"),
        (
            "config.json",
            {"architecture": "hf-hub:someone/model", "pretrained_cfg": {"crop_pct": 0.9}},
            "timm has no",
        ),
        ("config.json", {"num_hidden_layers": 13}, "lack encoder.layer.12"),
    ],
)
def test_backbone_with_remote_code_or_missing_weights_is_rejected(
    tmp_path, monkeypatch, file_name, config_overrides, expected_message
):
    shutil.copytree(fetch_snapshot(DINO_MODEL_NAME), model_directory := tmp_path / "model")
    (model_directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass A: pass")
    (model_directory / file_name).write_text(
        json.dumps(json.loads((model_directory / file_name).read_text()) | config_overrides)
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(MemorabilityError, match=expected_message):
        PooledBackbone("test/model", model_directory)
    assert not (tmp_path / "ran").exists()


PLUGIN_SOURCE = """
import numpy as np
from memorability.extractors import Extractor, Sampling, Spread, View

class Colour(Extractor):
    sampling = Sampling(Spread(1, 4), View("squash", 32))
    def __call__(self, frames):
        return {"main": frames.mean((1, 2)) / 255}

class Squared(Colour):
    def __call__(self, frames):
        return {"main": super().__call__(frames)["main"] ** 2}

class Broken(Colour):
    def __call__(self, frames):
        return frames.mean((1, 2))
"""


def test_plugin_adds_extractors_and_revisions_but_cannot_override_builtins(tmp_path, monkeypatch):
    (tmp_path / "added.py").write_text(PLUGIN_SOURCE)
    (dist_info_directory := tmp_path / "added-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text("Name: added\nVersion: 1\n")
    entry_points_text = (
        "[memorability.extractors]\ncolour = added:Colour\nbroken = added:Broken\nsiglip@9 = added:Colour\n"
    )
    (dist_info_directory / "entry_points.txt").write_text(entry_points_text)
    monkeypatch.syspath_prepend(tmp_path)
    dataset_directory = create_synthetic_dataset(tmp_path / "data", 16)
    training = memorability.train(create_recipe("colour"), dataset_directory, tmp_path / "out")
    original_score = memorability.score(dataset_directory / "clip0.mp4", model=training).short_term
    assert get_spearman(training) > 0.6

    (dist_info_directory / "entry_points.txt").write_text(entry_points_text + "colour@2 = added:Squared\n")
    assert re.fullmatch(
        r"2\+[0-9a-f]{8}", memorability.extract(dataset_directory / "clip0.mp4", "colour").versions["colour"]
    )
    assert memorability.score(dataset_directory / "clip0.mp4", model=training).short_term == original_score
    with pytest.raises(MemorabilityError, match="broken must return a dict of arrays"):
        memorability.extract(dataset_directory / "clip0.mp4", "broken")
    with pytest.raises(MemorabilityError, match="latest installed revision is 1"):
        load_extractor_class("siglip", 9)
    (dist_info_directory / "entry_points.txt").unlink()
    with pytest.raises(MemorabilityError, match="Install the package that adds it"):
        load_extractor_class("colour", 1)
