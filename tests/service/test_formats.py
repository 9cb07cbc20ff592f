"""A store that format version 1 wrote, which every later release must open. Never make the fixture again.

It is a data folder, with both indexes: SQLite's, and in redis.json the commands that rebuild Redis's.
"""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from hlod_runtime import Bundle
from hlod_schemas.jobs import Announcement
from hlod_schemas.plans import Plan, PlanLookup
from hlod_store import Store
from tests.service import programs

EXECUTABLE = "0ee2f743459d78b9660dbfe5765b8b3115d9fe1f3a2aea025ed961ae058d8f77"
PLAN = "8dbb6eaf49c1dbb4751a87293ff1f80694ecae6e1cbb98ef6144a6137d5d2388"
TENSOR = "08a93c99f8de4dd214bde6f0272943d049813fe36a3f13c2fe23a40ca8e19b9b"


@pytest.mark.parametrize("form", ["embedded", "cluster"])
def test_a_store_of_version_1_opens(settings_for, form, tmp_path, empty_redis):
    with tarfile.open(Path(__file__).with_name("fixtures") / "store-1.tar.gz") as fixture:
        fixture.extractall(tmp_path, filter="data")
    for command in json.loads((tmp_path / "data" / "redis.json").read_text()):
        empty_redis.client.execute_command(*command)

    with closing(Store(settings_for(form).model_copy(update={"data": tmp_path / "data"}))) as store:
        assert store.executables.describe(EXECUTABLE).name == "scale"
        assert Bundle.from_bytes(store.executables.bundle(EXECUTABLE)).manifest.id == EXECUTABLE
        assert store.executables.source(EXECUTABLE).startswith(b"HloModule scale")
        assert store.tensors.array(TENSOR).tolist() == [1, 2, 3, 4]
        plan = Plan.model_validate(programs.plan())
        assert store.plans.get(PLAN) == store.plans.look_up(PlanLookup(problem=plan.problem)) == plan


def test_an_announcement_keeps_the_fields_that_other_releases_read():
    gpu = {"device": "cuda:0", "plan_device": "an H100", "gpu": "sm_90", "gpu_targets": ["sm_90"]}
    capabilities = gpu | {"compilers": {"host": "0" * 64}, "cpu_features": ["avx2"]}
    stored = {"name": "worker", "abilities": capabilities, "workers": [], "expires_at": 1.0, "refusal": None}

    announcement = Announcement.model_validate_json(json.dumps(stored))

    assert announcement.capabilities.gpu == "sm_90"
    assert json.loads(announcement.model_dump_json()) == stored
