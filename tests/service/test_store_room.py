"""How jobs' results, uploads and the cache share the store's cap and its disk."""

import errno
import os
import shutil
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from hlod_schemas.problems import Failure
from hlod_schemas.settings import MiB
from hlod_schemas.tensors import tensor_ref
from hlod_store import Store
from hlod_store.backends import store_errors
from hlod_store.blobs import FolderBlobs
from hlod_store.results import DELETED
from hlod_store.uploads import Upload

pytestmark = pytest.mark.parametrize("form", ["embedded", "cluster"])

CACHE = [f"bundles/{number:064x}" for number in range(80)]
RESULTS = [f"results/{number:032x}" for number in range(12)]


@pytest.fixture
def clock():
    return SimpleNamespace(now=time.time())


@pytest.fixture
def open_store(settings_for, form, clock):
    def opened(**fields):
        store = Store(settings_for(form, hold_seconds=0, **fields))
        store.artifacts._now = lambda: clock.now
        return closing(store)

    return opened


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Makes the store's folder a disk of `size` bytes, which reports and refuses as a real one does."""
    disk = SimpleNamespace(size=5 * MiB)

    def free():
        return max(0, disk.size - sum(path.stat().st_size for path in tmp_path.glob("v1/*/*")))

    def limited(method, size_of):
        def call(self, *arguments):
            with store_errors():
                if size_of(arguments[-1]) > free():
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            method(self, *arguments)

        return call

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=disk.size, free=free()))
    monkeypatch.setattr(FolderBlobs, "write", limited(FolderBlobs.write, len))
    monkeypatch.setattr(FolderBlobs, "probe", limited(FolderBlobs.probe, int))
    return disk


def fill(store, size, hold=None):
    for name in CACHE:
        store.artifacts.put(name, bytes(size // len(CACHE) - 4), hold)


def stored(store, names):
    return [store.artifacts._blobs.size(name) is not None for name in names]


def test_results_evict_only_each_other_and_expire(open_store, clock):
    with open_store(store_bytes=16_000) as store:
        fill(store, 16_000)
        for name in RESULTS:
            clock.now += 11
            store.artifacts.put(name.replace("results", "payloads"), bytes(100))
            store.results.add(name, bytes(1500))
        assert stored(store, RESULTS) == [False] * 10 + [True] * 2
        store.artifacts.put(CACHE[0], bytes(196))
        assert all(stored(store, CACHE))
        clock.now += 1000
        store.artifacts.put(CACHE[0], bytes(196))
        assert store.artifacts.total_bytes() == 16_000


def test_a_new_result_can_be_fetched_however_large_it_is(open_store):
    with open_store(store_bytes=1000) as store:
        for name in RESULTS:
            store.results.add(name, bytes(5000))
        assert all(stored(store, RESULTS))


def test_a_result_is_freed_by_its_last_reader(open_store):
    with open_store() as store:
        store.results.add(RESULTS[0], b"shared")
        for reader, left in [("first", b"shared"), ("first", b"shared"), ("second", DELETED)]:
            store.results.release(RESULTS[0], reader, readers=2)
            assert store.artifacts.get(RESULTS[0]) == left


def test_what_cannot_fit_is_refused_before_any_eviction(open_store, disk):
    large, half = np.zeros(6 * MiB, np.uint8), np.zeros(3 * MiB, np.uint8)
    with open_store(store_bytes=8 * MiB) as store:
        fill(store, 4 * MiB)
        for status, attempt in [
            (507, lambda: store.tensors.add(large)),
            (507, lambda: store.tensors.add_all([half, half + 1], "")),
            (413, lambda: store.tensors.add_all([half, large], "")),
            (507, lambda: store.uploads.add(Upload("", tensor_ref(half), "u8", half.shape), 0, bytes(2 * MiB))),
            (507, lambda: store.results.add(RESULTS[0], half.tobytes())),
        ]:
            with pytest.raises(Failure) as raised:
                attempt()
            assert raised.value.problem.status == status
            assert all(stored(store, CACHE))
        assert store.tensors.has(store.tensors.add(half))
        assert 0 < sum(stored(store, CACHE)) < len(CACHE)


def test_a_full_disk_is_writable_once_something_can_be_evicted(open_store, disk, clock):
    with open_store(store_bytes=8 * MiB) as store:
        fill(store, disk.size, hold=60)
        assert "No space left" in store.why_not_writable()
        assert all(stored(store, CACHE))
        clock.now += 61
        assert store.why_not_writable() is None
        assert sum(stored(store, CACHE)) > len(CACHE) / 2
