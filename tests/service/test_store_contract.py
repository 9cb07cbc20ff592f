"""What every form of the store must do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from hlod_schemas.plans import Plan, PlanFilter
from hlod_schemas.problems import Failure
from hlod_schemas.tensors import tensor_ref
from hlod_store import Store
from hlod_store.uploads import Upload
from tests.service import programs

every_form = pytest.mark.parametrize("form", ["embedded", "cluster", "s3"])
both_indexes = pytest.mark.parametrize("form", ["embedded", "cluster"])


def name(number):
    return f"kernels/{number:064x}"


def plan(**changes):
    return Plan.model_validate(programs.plan(**changes))


@pytest.fixture
def settings(settings_for, form):
    return settings_for(form, store_bytes=1000, hold_seconds=0, lease_seconds=1)


@pytest.fixture
def store(settings):
    with closing(Store(settings)) as store:
        yield store


@every_form
def test_an_artifact_is_there_for_others_until_it_is_deleted(store, settings):
    assert store.artifacts.get(name(1)) is None
    store.artifacts.put(name(1), b"first")
    store.artifacts.put(name(1), b"")
    with closing(Store(settings)) as other:
        assert other.artifacts.get(name(1)) == b""
        other.artifacts.delete(name(1))
    assert (store.artifacts.get(name(1)), store.artifacts.has(name(1))) == (None, False)
    assert store.artifacts.total_bytes() == 0


@every_form
def test_the_artifact_used_longest_ago_is_evicted(store):
    for number in (1, 2, 3):
        store.artifacts.put(name(number), bytes(300))
    store.artifacts.get(name(1))
    store.artifacts.put(name(4), bytes(300))
    assert [store.artifacts.has(name(number)) for number in (1, 2, 3, 4)] == [True, False, True, True]
    assert store.artifacts.total_bytes() <= 1000


@every_form
def test_a_hit_stays_fetchable_however_full_the_store_gets(store, settings):
    store.artifacts.put(name(1), bytes(600))
    with closing(Store(settings.model_copy(update={"hold_seconds": 3600}))) as api:
        assert api.artifacts.has(name(1))
    for number in range(2, 6):
        store.artifacts.put(name(number), bytes(600))
    assert store.artifacts.touch_all([name(number) for number in range(1, 6)]) == [True, False, False, False, True]
    assert store.artifacts.get(name(1)) == bytes(600)


@every_form
def test_an_artifact_is_a_hit_only_with_its_companions(store):
    store.artifacts.put(name(1), b"description")
    assert store.artifacts.get(name(1), along_with=[name(2)]) is None
    store.artifacts.put(name(2), b"bundle")
    assert store.artifacts.get(name(1), along_with=[name(2)]) == b"description"


@both_indexes
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"!" + data[1:], lambda data: b""])
def test_damaged_bytes_are_a_miss(store, settings, damage):
    store.artifacts.put(name(1), b"a kernel's code")
    path = settings.data / "v1" / name(1)
    path.write_bytes(damage(path.read_bytes()))
    assert store.artifacts.get(name(1)) is None
    assert store.artifacts.total_bytes() == 0


@every_form
def test_many_artifacts_are_written_and_read_at_once(store):
    store.artifacts.put(name(0), b"alone")
    store.artifacts.put(name(1), b"replaced")
    many = {name(number): bytes([number]) * number for number in range(1, 5)}
    store.artifacts.put_many(many)
    store.artifacts.put_many({})
    assert store.artifacts.get_many([name(number) for number in range(8)]) == {name(0): b"alone"} | many
    assert (store.artifacts.get(name(3)), store.artifacts.get_many([])) == (b"\3\3\3", {})
    assert store.artifacts.total_bytes() == 5 + 10 + 5 * 4


@both_indexes
def test_one_damaged_or_missing_artifact_does_not_hide_the_others(store, settings):
    store.artifacts.put_many({name(number): b"code" for number in range(3)})
    (settings.data / "v1" / name(0)).write_bytes(b"damaged")
    (settings.data / "v1" / name(1)).unlink()
    assert store.artifacts.get_many([name(number) for number in range(3)]) == {name(2): b"code"}


@both_indexes
def test_a_write_of_many_evicts_down_to_the_cap(store):
    store.artifacts.put(name(0), bytes(500))
    store.artifacts.put_many({name(number): bytes(300) for number in (1, 2, 3)})
    assert store.artifacts.touch_all([name(number) for number in range(4)]) == [False, True, True, True]


@both_indexes
def test_thousands_of_names_can_be_kept_at_once(store):
    store.artifacts.put(name(9000), b"")
    assert store.artifacts.touch_all([name(number) for number in range(10_000)]).index(True) == 9000


@pytest.mark.parametrize("form", ["embedded"])
@pytest.mark.parametrize("bad", ["../index.sqlite", "kernels/../../x", "/etc/passwd", name(1) + "\n", "kernels/AB"])
def test_only_well_formed_names_become_paths(store, bad):
    for use in (store.artifacts.get, store.artifacts.delete, lambda bad: store.artifacts.put(bad, b"")):
        with pytest.raises(ValueError, match="not an artifact's name"):
            use(bad)


@every_form
def test_a_tensor_is_named_by_its_type_and_its_bytes(store):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    refs = [store.tensors.add(each) for each in (array, array.copy(order="F"), array.reshape(3, 2))]
    assert refs[0] == refs[1] != refs[2]
    np.testing.assert_array_equal(store.tensors.array(refs[0]), array)
    assert store.tensors.missing([*refs, "0" * 64]) == {"0" * 64}


def test_a_missing_bucket_is_a_clear_failure(settings_for):
    settings = settings_for("s3", s3="s3://no-such-bucket")
    with closing(Store(settings)) as store, pytest.raises(Failure, match="S3 cannot be used"):
        store.artifacts.put(name(1), b"")


@both_indexes
def test_a_plan_is_found_only_for_its_problem_and_device(store):
    stored = plan()
    store.plans.put(stored)
    assert store.plans.get(stored.key) == stored
    assert store.plans.get(plan(device="H100, cuDNN 9.2").key) is None
    assert store.plans.get(plan(features=16).key) is None
    store.plans.put(plan(device="A100"))
    store.plans.put(plan(features=16))
    assert {found.device for found in store.plans.for_problem(stored.problem)} == {stored.device, "A100"}


@both_indexes
def test_pages_give_every_plan_once(store):
    plans = [plan(features=features) for features in range(1, 7)]
    store.plans.import_all(plans)
    pages = [store.plans.page("", 2)]
    while pages[-1].next:
        pages.append(store.plans.page(pages[-1].next, 2))
    assert [len(page.items) for page in pages] == [2, 2, 2]
    assert [item.key for page in pages for item in page.items] == sorted(each.key for each in plans)


def mixed_plans():
    kinds = (programs.plan, programs.gemm_plan, lambda device, n: programs.kernel_plan(device, f"{n:064x}"))
    return [Plan.model_validate(make(device, n)) for make in kinds for n in range(1, 8) for device in ("A100", "H100")]


@both_indexes
@pytest.mark.parametrize(("kind", "device"), [("all", ""), ("all", "A1"), ("kernel", "H"), ("convolution", "")])
def test_every_page_but_the_last_is_full_whatever_the_filter(store, kind, device, monkeypatch):
    monkeypatch.setattr("hlod_store.plans._ROWS_A_READ", 3)
    store.plans.import_all(plans := mixed_plans())
    pages = [store.plans.page("", 2, wanted := PlanFilter(kind=kind, device=device))]
    while pages[-1].next:
        pages.append(store.plans.page(pages[-1].next, 2, wanted))
    expected = sorted(each.key for each in plans if kind in ("all", each.problem.plan_kind) and device in each.device)
    assert [[item.key for item in page.items] for page in pages] == [
        expected[n : n + 2] for n in range(0, len(expected), 2)
    ]


@both_indexes
def test_plans_of_all_kinds_are_read_together_and_deleted_by_key(store):
    store.plans.import_all(plans := mixed_plans()[::7])
    assert store.plans.delete(plans[-1].key) and store.plans.get(plans[-2].key) == plans[-2]
    absent = [("gemm", f"{n:064x}") for n in range(1200)]
    found = store.plans.get_many([*absent, *((each.problem.plan_kind, each.key) for each in plans)])
    assert found == [None] * len(absent) + [*plans[:-1], None]


def test_the_keys_that_earlier_releases_read_in_redis_hold_only_convolutions(settings_for, empty_redis):
    with closing(Store(settings_for("cluster"))) as store:
        store.plans.import_all(plans := mixed_plans())
    convolutions = sorted(each.key for each in plans if each.problem.kind == "forward")
    client = empty_redis.client
    assert sorted(client.hkeys("hlod:v1:plans")) == client.zrange("hlod:v1:plans:order", 0, -1) == convolutions


@both_indexes
def test_only_an_operators_changes_revise_the_plans(store):
    revisions = [store.plans.revision()]
    for change, argument in [(store.plans.put, plan()), (store.plans.delete, plan().key), (store.plans.import_all, [])]:
        change(argument)
        revisions.append(store.plans.revision())
    assert revisions[0] == revisions[1] != revisions[2] != revisions[3]
    assert not store.plans.delete(plan().key)


@both_indexes
@pytest.mark.parametrize("text", ['{"engine": 3', plan(features=2).model_dump_json()])
def test_a_damaged_plan_is_a_miss(store, text):
    store.plans._write("convolution", plan().key, text)
    assert store.plans.get(plan().key) is None
    assert store.plans.page("", 10).items == []


@both_indexes
def test_one_worker_at_a_time_tunes_a_key(settings):
    inside, together = threading.Semaphore(1), threading.Barrier(3)

    def tune(_):
        with closing(Store(settings)) as store:
            together.wait()
            with store.plans.tuning(plan().key):
                is_alone = inside.acquire(blocking=False)
                time.sleep(0.05)  # room for the others to barge in
                inside.release()
                return is_alone

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(tune, range(3)))


@pytest.mark.parametrize("form", ["embedded", "cluster", "s3"])
def test_pieces_are_joined_and_one_that_was_lost_is_asked_for_again(settings_for, form):
    array = np.arange(100, dtype=np.float32)
    upload, data = Upload("owner", tensor_ref(array), "f32", [100]), array.tobytes()
    with closing(Store(settings_for(form))) as store:
        assert store.uploads.add(upload, 0, data[:150]) == [(150, 400)]
        store.artifacts.delete(upload.name((0, 150)))
        assert store.uploads.add(upload, 150, data[150:]) == [(0, 150)]
        assert store.uploads.add(upload, 0, data[:150]) == []
        np.testing.assert_array_equal(store.tensors.array(upload.ref), array)
        assert [store.tensors.withdraw(upload.ref, owner) for owner in ("other", "owner")] == [False, True]
        assert (store.artifacts.total_bytes(), store.artifacts.labels(upload.name())) == (0, set())


@every_form
def test_a_large_artifact_is_written_in_chunks_and_read_whole(settings_for, form):
    data = np.random.default_rng(0).bytes(33 << 20)  # more than one of S3's parts
    with closing(Store(settings_for(form))) as store:
        store.artifacts.put(name(1), data)
        assert store.artifacts.has(name(1))
        assert store.artifacts.view(name(1)) == data
