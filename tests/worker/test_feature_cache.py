"""Features return to their caller directly, and the store is only a cache."""

import numpy as np
import pytest

from memorability_core.files.inputs import LocalInput
from memorability_core.settings import Settings
from memorability_worker.local import LocalWorker
from tests.support.media import write_static_clip


@pytest.fixture
def worker(tmp_path):
    with LocalWorker(Settings(data_dir=tmp_path / "data")) as worker:
        yield worker


def extract_aesthetic_features(worker, path):
    spec = worker.pipeline.extractors.get_by_name("aesthetic").spec
    (extraction,) = worker.extract_inputs([LocalInput(path.name, path)], [spec])
    return extraction.features["aesthetic"]


def test_computed_features_equal_cached_features(worker, tmp_path, monkeypatch):
    path = write_static_clip(tmp_path / "a.mp4", 0)
    computed = extract_aesthetic_features(worker, path)
    monkeypatch.setattr(worker.pipeline.decoders, "decode_samples", lambda *_: pytest.fail("decoded again"))
    cached = extract_aesthetic_features(worker, path)
    assert computed.description == cached.description
    np.testing.assert_equal(computed.parts, cached.parts)


def test_features_are_returned_even_if_store_loses_them(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(worker.store, "get", lambda key: None)
    assert extract_aesthetic_features(worker, write_static_clip(tmp_path / "a.mp4", 0)).row_count > 0
