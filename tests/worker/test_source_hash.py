"""Tests that a plugin extractor's version changes only with source edits that can affect its features."""

import json
import sys
from importlib import invalidate_caches

import pytest

import memorability
from memorability.local import session
from memorability_worker.extractors import get_source_hash
from tests.support.synthetic_datasets import create_recipe, create_synthetic_dataset

pytestmark = pytest.mark.main_path
PLUGIN_FILES = {
    "edited/__init__.py": "from .colour import Colour",
    "edited/colour.py": """
from memorability.extractors import Extractor, Sampling, Spread, View
from edited.helpers import average
import edited_constants

SIDE = 32

class Colour(Extractor):
    sampling = Sampling(Spread(1, 4), View("squash", SIDE))
    def __call__(self, frames):
        return {"main": average(frames) / edited_constants.SCALE}
""",
    "edited/helpers.py": "def average(frames):\n    return frames.mean((1, 2))\n",
    "edited_constants.py": "SCALE = 255\n",
    "edited-1.dist-info/METADATA": "Name: edited\nVersion: 1\n",
    "edited-1.dist-info/entry_points.txt": "[memorability.extractors]\nedited = edited:Colour\n",
}


@pytest.fixture
def edit_package(tmp_path, monkeypatch):
    """Return a function that reinstalls the plugin with `old` replaced by `new`.

    It also clears the import and session caches, to simulate a new process.
    """

    def install_edited_package(old="", new=""):
        for name, text in PLUGIN_FILES.items():
            (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace(old, new))
        for name in [name for name in sys.modules if name.startswith("edited")]:
            del sys.modules[name]
        invalidate_caches()
        session._get_cached_session.cache_clear()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    install_edited_package()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return install_edited_package


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ('"main": average', '"main": 2 * average', True),
        ("SIDE = 32", "SIDE = 64", True),
        ("frames.mean", "frames.std", True),
        ("SCALE = 255", "SCALE = 256", True),
        ("SIDE = 32", "SIDE = 32\nSIDE += 1", True),
        ("SIDE = 32", "SIDE = (\n    32  # Pixels.\n)", False),
        ("class Colour(Extractor):", "class Colour(Extractor):\n    'The mean colour.'", False),
        ("SCALE}\n", "SCALE}\nimport math\nPOWER = 2\nclass Squared(Colour):\n    power = POWER\n", False),
    ],
)
def test_source_hash_changes_only_for_edits_that_can_affect_features(edit_package, old, new, is_changed):
    original_hash = get_source_hash("edited", 1)
    edit_package(old, new)
    assert (get_source_hash("edited", 1) != original_hash) == is_changed


def test_source_edit_yields_new_features_that_older_bundle_rejects(edit_package, tmp_path):
    dataset_directory = create_synthetic_dataset(tmp_path / "data", 12)
    training = memorability.train(create_recipe("edited"), dataset_directory, tmp_path / "model")
    original_features = memorability.extract(dataset_directory / "clip0.mp4", "edited")["edited"]
    expected_score = memorability.score(dataset_directory / "clip0.mp4", model=training).short_term

    # Bundle format 3 stores the extractor version without a source hash.
    manifest = json.loads(manifest_text := (training.path / "manifest.json").read_text())
    (training.path / "manifest.json").write_text(
        manifest_text.replace(manifest["features"][0]["version"], "1")
    )
    assert memorability.score(dataset_directory / "clip0.mp4", model=training).short_term == expected_score
    (training.path / "manifest.json").write_text(manifest_text)

    edit_package("SCALE = 255", "SCALE = 510")
    assert memorability.extract(dataset_directory / "clip0.mp4", "edited")["edited"] == pytest.approx(
        original_features / 2
    )
    unseen_directory = create_synthetic_dataset(tmp_path / "unseen", 2, seed=9)
    with pytest.raises(memorability.MemorabilityError, match="code of the extractor edited has changed"):
        memorability.score(unseen_directory / "clip0.mp4", model=training)
