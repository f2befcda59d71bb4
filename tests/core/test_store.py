"""Contract tests that run against every store implementation."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from memorability_core.errors import MemorabilityError
from memorability_core.features import FeatureMetadata, Features
from memorability_core.jobs.records import Outcome, now
from memorability_core.settings import Settings
from memorability_core.store import open_store


@pytest.fixture(params=["filesystem", "s3"])
def store(request, tmp_path):
    url = (
        f"{request.getfixturevalue('s3_store_url')}/{secrets.token_hex(4)}" if request.param == "s3" else None
    )
    return open_store(Settings(data_dir=tmp_path, store_url=url))


def test_get_returns_the_last_value_put(store):
    store.put("a/b/c@1.bin", b"old")
    store.put("a/b/c@1.bin", b"newer")
    store.put("a/empty", b"")
    assert (store.get("a/b/c@1.bin"), store.get_size("a/b/c@1.bin")) == (b"newer", 5)
    assert store.get("a/empty") == b"" and store.exists("a/empty")


def test_missing_key_returns_none_and_can_be_deleted(store):
    store.delete("no/thing")
    assert (store.get("no/thing"), store.get_size("no/thing"), store.list_names("no")) == (None, None, [])


def test_list_names_returns_sorted_direct_children_of_prefix(store):
    for key in ("f/b", "f/a", "f/deeper/c", "f2/d"):
        store.put(key, b"x")
    assert store.list_names("f") == ["a", "b"]
    assert sorted(store.get_modification_times("f")) == ["a", "b"] and store.list_first_names(
        "f/deeper", 5
    ) == ["c"]
    assert abs((store.get_modification_times("f")["a"] - now()).total_seconds()) < 60


def test_walk_keys_is_sorted_and_resumes_after_any_key(store):
    paths = [f"{a}/{b}/{c}" for a in "13" for b in "13" for c in "13"]
    for path in paths[::-1]:
        store.put(f"w/x/{path}", b"")
    store.put("w/x2/1/1/1", b"")
    for after in ["", *(f"{a}/{b}/{c}" for a in "01234" for b in "0134" for c in "0134")]:
        assert list(store.walk_keys("w/x", after)) == [path for path in paths if path > after], after
    assert list(store.walk_keys("w/none")) == store.list_first_names("w/none", 1) == []


def test_delete_tree_removes_nested_keys_and_preserves_siblings(store):
    keys = ("s/a/top", "s/a/b/c/deep", "s/a.json", "s/ab/other")
    for key in keys:
        store.put(key, b"x")
    store.delete_tree("s/a")
    store.delete_tree("s/none")
    assert [store.exists(key) for key in keys] == [False, False, True, True]


def test_exactly_one_concurrent_put_if_absent_succeeds(store):
    with ThreadPoolExecutor(8) as executor:
        write_results = list(executor.map(lambda n: store.put_if_absent("race/key", bytes([n])), range(8)))
    assert sum(write_results) == 1 and store.get("race/key") == bytes([write_results.index(True)])


def test_concurrent_get_never_returns_a_partial_write(store):
    versions = [bytes([n]) * 300_000 for n in range(2)]
    store.put("x/key", versions[0])
    with ThreadPoolExecutor(1) as executor:
        write_future = executor.submit(lambda: [store.put("x/key", versions[n % 2]) for n in range(20)])
        while not write_future.done():
            assert store.get("x/key") in versions


def test_large_file_round_trips_and_leaves_no_temporary_file(store, tmp_path):
    content = np.random.default_rng(0).bytes(12_000_000)
    with store.create_temporary_file() as temporary_path:
        temporary_path.write_bytes(content)
        store.put_file("videos/v", temporary_path)
    with store.open_as_file("videos/v") as path:
        assert path.read_bytes() == content
    assert b"".join(store.iter_chunks("videos/v")) == content
    assert b"".join(store.iter_chunks("videos/v", range(7, 3_000_000))) == content[7:3_000_000]
    assert not list((tmp_path / "incoming").iterdir())


def test_features_round_trip_through_bytes():
    features = Features(
        {"main": np.arange(6, dtype=np.float32).reshape(3, 2).T}, FeatureMetadata(duration_seconds=1.5)
    )
    restored = Features.from_bytes(features.to_bytes())
    assert (
        restored.description == features.description
        and (restored.parts["main"] == features.parts["main"]).all()
    )


def test_newer_format_version_is_rejected_and_named_in_the_error():
    with pytest.raises(MemorabilityError, match="format 99, by a newer"):
        Outcome.model_validate_json('{"format_version": 99, "status": "done"}')
