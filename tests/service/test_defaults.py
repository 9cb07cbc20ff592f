"""The limits that are derived from the machine's memory and from the disk."""

import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest

from hlod_runtime import open_device
from hlod_schemas.settings import GiB, MiB
from hlod_store import Store, capacity
from hlod_worker import memory

UNLIMITED = 2**63 - 4096


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 64 * MiB}, 64 * MiB),
        ("0::/pods/one", {"pods/one/memory.max": "max", "pods/memory.max": 32 * MiB}, 32 * MiB),
        ("4:memory:/docker/unseen\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 16 * MiB}, 16 * MiB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED}, None),
        ("0::/", {}, None),
    ],
)
def test_a_cgroups_limit_counts_where_it_is_below_the_machines_memory(tmp_path, groups, files, limit):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    machine = memory.host_bytes(tmp_path / "nowhere")
    assert 64 * MiB < machine < UNLIMITED
    assert memory.host_bytes(tmp_path) == (limit or machine)


@pytest.mark.parametrize("name", ["host", "emulator"])
def test_the_cpus_limits_come_from_its_memory_unless_they_are_set(settings_for, monkeypatch, name):
    def limits(**fields):
        settings, device = settings_for("embedded", workers=4, **fields), open_device(name)
        tensors = [memory.hot_tensor_bytes(settings, owns_gpu=owns) for owns in (False, True)]
        return [memory.run_bytes(settings, device, 8), memory.hot_executable_bytes(settings, device), *tensors]

    monkeypatch.setattr(memory, "host_bytes", lambda: 64 * GiB)
    assert limits() == [32 * GiB, 2 * GiB, 2 * GiB, 16 * GiB]
    assert limits(max_run_bytes="100GiB", hot_bytes=0) == [100 * GiB, 0, 0, 0]


@pytest.mark.parametrize(("fields", "kept"), [({}, 5), ({"store_bytes": 8000}, 8)])
def test_the_store_takes_half_of_its_room_unless_its_cap_is_set(settings_for, monkeypatch, fields, kept):
    with closing(Store(settings_for("embedded", hold_seconds=0, **fields))) as store:
        artifacts = store.artifacts
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=10_000 - artifacts.total_bytes())
        )
        for number in range(9):
            artifacts.put(f"tensors/{number:064x}", bytes(996))  # with its checksum, 1,000 bytes
        assert artifacts.total_bytes() == 1000 * kept


@pytest.mark.parametrize(("size", "cap"), [(0, 10 * GiB), (2**63, 1024 * GiB)])
def test_a_file_system_with_no_real_size_gets_a_fixed_cap(tmp_path, monkeypatch, size, cap):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=size, free=size))
    assert capacity.from_disk_space(tmp_path, 0) == cap
