import importlib.metadata
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from PIL import Image, ImageOps

from ageflow.appearance.model import AppearanceModel
from ageflow.evaluation.evaluate import evaluate
from ageflow.training import data_module
from ageflow.training.loading import load_data
from ageflow.training.train import train
from ageflow.utils import cache as cache_module
from ageflow.utils.cache import Cache

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Cache().directory


def create_entry():
    return {"values": torch.rand(1000)}


def get_values(key=0, cache=None):
    return (cache or Cache()).get_or_compute([key], create_entry, CPU)["values"]


@pytest.mark.parametrize("run", [evaluate, train])
def test_cache_shares_textures_and_subspaces_between_estimators(faces, config, run, monkeypatch):
    run(faces, config("estimator=linear"))
    monkeypatch.delattr(data_module, "extract_textures")
    monkeypatch.setattr(AppearanceModel, "fit_parts", None)
    run(faces, config("estimator=distance"))
    with pytest.raises(NameError):
        run(faces, config("texture.size=33"))


def test_cache_misses_when_any_input_changes(fgnet, config):
    def assert_matches_uncached(faces, *overrides):
        actual = evaluate(faces, config(*overrides)).predictions
        assert actual == evaluate(faces, config(*overrides, "cache.enabled=false")).predictions
        results.append(actual)

    results, faces = [], load_data(fgnet, config()).faces
    first, *others = faces
    assert_matches_uncached(faces)
    ImageOps.autocontrast(Image.open(first.photo), cutoff=10).save(first.photo)
    assert_matches_uncached(faces)
    assert_matches_uncached([replace(first, landmarks=first.landmarks + 1), *others])
    assert_matches_uncached([replace(first, age=first.age + 9), *others])
    assert_matches_uncached(faces, "seed=1")
    assert_matches_uncached(faces, "appearance.texture_components=9")
    assert_matches_uncached(faces, "appearance.name=aam")
    assert all(results.count(result) == 1 for result in results)
    assert_matches_uncached(faces)


def test_cache_misses_after_timm_upgrade(monkeypatch):
    def get_version(name):
        return "99" if name == "timm" else importlib.metadata.version(name)

    original = get_values()
    monkeypatch.setattr(cache_module, "version", get_version)
    uncached_digest = cache_module._compute_software_digest.__wrapped__
    monkeypatch.setattr(cache_module, "_compute_software_digest", uncached_digest)
    assert not get_values().equal(original)


def test_cache_round_trips_scalar_empty_and_bfloat16_tensors():
    expected = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "mask": torch.tensor([True, False]),
        "half": torch.rand(3, 2).bfloat16().T,
    }
    Cache().get_or_compute([], lambda: expected, CPU)
    torch.testing.assert_close(Cache().get_or_compute([], dict, CPU), expected, atol=0, rtol=0)


def test_cache_computes_entry_once_for_parallel_jobs():
    def create_entry_slowly():
        time.sleep(0.1)
        return create_entry()

    def run_job(_):
        return Cache().get_or_compute([], create_entry_slowly, CPU)["values"]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run_job, range(4))
    assert all(other.equal(first) for other in others)


def test_cache_evicts_least_recently_used_entries(cache_directory):
    cache = Cache(limit_gb=13e-6)
    expected = get_values("recent", cache)
    for index in range(6):
        get_values(index, cache)
        time.sleep(0.02)
        assert get_values("recent", cache).equal(expected)
    assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= 13_000


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-8],
        lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
        lambda content: content.replace(b'"F32"', b'"I32"'),
        lambda content: content.replace(b'"values"', b'"valuez"'),
    ],
    ids=["truncated", "flipped_bit", "dtype", "name"],
)
def test_cache_recomputes_corrupt_entry(cache_directory, corrupt):
    get_values()
    (path,) = cache_directory.glob("*.safetensors")
    path.write_bytes(corrupt(path.read_bytes()))
    expected = create_entry()
    assert Cache().get_or_compute([0], lambda: expected, CPU)["values"].equal(expected["values"])
    assert get_values().equal(expected["values"])


@pytest.mark.parametrize("enabled", [True, False])
def test_cache_removes_temporary_files_of_killed_writer(cache_directory, enabled):
    get_values()
    (cache_directory / "0123.partial").mkdir()
    for name in ("0123.partial/.tmpAbC123", ".tmpAbC123", ".ageflow-0123.partial"):
        (cache_directory / name).write_bytes(b"faces")
    get_values(cache=Cache(enabled=enabled))
    assert {path.suffix for path in cache_directory.rglob("*")} <= {".lock", ".safetensors"}


def test_cache_stages_writes_where_only_an_abandoned_one_is_removed(cache_directory, monkeypatch):
    def save_during_other_job(tensors, path, metadata):
        save_file(tensors, path, metadata)
        assert path.parent.match("*.partial")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(get_values, 1, Cache(enabled=False)).result()

    save_file = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", save_during_other_job)
    assert get_values().equal(get_values())
    assert not list(cache_directory.glob("*.partial"))


def test_cache_computes_without_usable_directory(cache_directory):
    cache_directory.parent.write_text("not a directory")
    assert len(get_values()) == 1000


def test_disabled_cache_writes_nothing(cache_directory):
    get_values(cache=Cache(enabled=False))
    assert not cache_directory.exists()
