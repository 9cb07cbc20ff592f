"""Arrays that stay on several devices in shards."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from hlod_runtime import BadInputs, DeviceGroup, GroupExecutable, OutOfMemory, Stopped
from hlod_runtime.bundle import Sharding, TensorSpec
from hlod_runtime.rendezvous import Rendezvous
from tests.runtime.programs import bundle, counted_loop, device, needs_replicas, scal
from tests.runtime.test_replicas import INFEED, SUM, X

pytestmark = needs_replicas(4)
BY_ROWS = replace(TensorSpec.parse("f32[1,8]"), sharding=Sharding((4, 1), ((0, 1, 2, 3),)))


def loaded(group, body=SUM, functions=""):
    """Loads a program in which each of four devices updates its row."""
    signature = {"parameters": (BY_ROWS,), "results": (BY_ROWS,), "replicas": 4}
    return GroupExecutable(bundle(body, {"x": X[0]}, functions, **signature), group)


def put(group):
    with group.first.device.in_use():
        return group.put(BY_ROWS, X)


@pytest.fixture
def group():
    return DeviceGroup(device())


def test_donated_shards_are_updated_where_they_lie_and_all_is_given_back(group):
    summing, array = loaded(group), put(group)
    addresses = [shard.buffer.address for shard in array.shards]
    for _ in range(3):
        old, array = array, summing.run([array], donate=[0], keep=[0]).kept[0]
    assert old.is_deleted and array.shape == X.shape
    assert ([shard.buffer.address for shard in array.shards], summing.times_bound) == (addresses, 4)
    assert (summing.run([array], fetch=[0], repeat=2).fetched[0] == 4**3 * X.sum(0)).all()
    group.release(array)
    summing.close()
    assert group.used == 0


def test_a_run_that_the_last_device_has_no_room_for_consumes_nothing(group, monkeypatch):
    summing, array = loaded(group), put(group)

    def no_room(*_):
        raise OutOfMemory("no room")

    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(summing._parts[3], "_bind", no_room)
        summing.run([array], donate=[0], keep=[0])
    assert (summing.run([array], donate=[0], fetch=[0]).fetched[0] == X.sum(0)).all()


def test_an_executable_goes_on_after_anothers_failure(group):
    summing = loaded(group)
    array = summing.run([X], keep=[0]).kept[0]
    with pytest.raises(BadInputs, match="no infeed"):
        loaded(group, f"{SUM} {INFEED}").run([X])
    assert (summing.run([array], donate=[0], fetch=[0]).fetched[0] == 4 * X.sum(0)).all()


def test_a_stop_ends_every_devices_loop(group):
    body, loop = counted_loop("body", 2**62, f"{scal(1)} {SUM}")
    endless, rendezvous = loaded(group, loop, body), Rendezvous(1)
    threading.Timer(0.1, rendezvous.fail, [Stopped()]).start()
    with pytest.raises(Stopped):
        endless.run([np.zeros_like(X)], rendezvous=rendezvous)
