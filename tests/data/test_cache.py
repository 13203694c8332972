import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from fbeta_tuner import InputError
from fbeta_tuner.utils.cache import evict_entries, load_cached_array, open_cache_directory
from fbeta_tuner.utils.files import write_array
from tests.helpers import ROOT

VALUES = np.arange(10_000).astype(np.uint8)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir(mode=0o755)
    monkeypatch.setenv("FBETA_TUNER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build_array(path):
    write_array(path, VALUES.shape, np.uint8, [VALUES])
    return {"count": 3}


def load_entry(key, build=build_array, **options):
    return load_cached_array("test", key, build, lease_until_exit=False, **options)


def test_entry_is_built_once():
    load_entry("a")
    cached = load_entry("a", build=lambda path: pytest.fail("rebuilt"))
    assert (cached.array == VALUES).all() and cached.metadata == {"count": 3}


@pytest.mark.skipif(os.name == "nt", reason="POSIX file modes")
def test_files_are_private_in_existing_directory(cache_directory):
    load_entry("a")
    open_cache_directory("gallery", "run")
    assert {path.stat().st_mode & 0o077 for path in cache_directory.rglob("*")} == {0}


@pytest.mark.parametrize("name", ["array.npy", "metadata.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"[]", lambda b: b.replace(b"3", b"4")],
)
def test_damaged_entry_is_rebuilt(name, damage):
    path = load_entry("a").path.with_name(name)
    path.write_bytes(damage(path.read_bytes()))
    cached = load_entry("a")
    assert np.array_equal(cached.array, VALUES) and cached.metadata == {"count": 3}


def test_least_recently_used_entry_is_evicted(monkeypatch, cache_directory):
    monkeypatch.setenv("FBETA_TUNER_CACHE_GB", "25e-6")
    (cache_directory / "unrelated.npy").write_bytes(bytes(50_000))
    paths = {key: load_entry(key).path for key in "abac"}
    assert [key for key, path in paths.items() if path.exists()] == ["a", "c"]
    assert (cache_directory / "unrelated.npy").exists()


def test_superseded_version_is_deleted_once_unused():
    cached = load_entry("a", version="1")
    path, view = cached.path, cached.array[:5]
    del cached
    load_entry("a", version="2")
    assert path.exists()
    del view
    gc.collect()
    assert load_entry("a", version="2").path.exists() and not path.exists()


def test_entry_of_running_process_is_not_evicted(monkeypatch):
    monkeypatch.setenv("FBETA_TUNER_CACHE_GB", "0")
    script = (
        "from fbeta_tuner.utils.cache import open_cache_directory as open_directory\n"
        "path = open_directory('gallery') / 'a'; path.write_text('a'); print(path); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], cwd=ROOT, text=True, **pipes) as process:
        path = process.stdout.readline().strip()
        evict_entries()
        assert os.path.exists(path)
        process.kill()
    evict_entries()
    assert not os.path.exists(path)


def test_invalid_settings_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("FBETA_TUNER_CACHE_GB", "10GB")
    with pytest.raises(InputError, match=r"FBETA_TUNER_CACHE_GB.*'10GB'"):
        load_entry("a")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FBETA_TUNER_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="Set FBETA_TUNER_CACHE"):
        load_entry("a")
