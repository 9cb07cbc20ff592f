"""NCCL's communicators are shared, counted, and aborted only as NCCL allows."""

import gc
import threading
import time

import pytest

from hlod_runtime import BadInputs, Executable, OutOfMemory
from hlod_runtime.devices.cuda import collectives, nccl
from tests.runtime.cuda import machine, nccl_stand_in
from tests.runtime.programs import bundle, device
from tests.runtime.test_replicas import INFEED, SUM, X


@pytest.fixture(autouse=True)
def no_links_before_or_after():
    gc.collect()
    assert not nccl_stand_in.links
    yield
    assert not nccl_stand_in.broken_rules


def summing(before="", after="", **options):
    return Executable(bundle(f"{before} {SUM} {after}", {"x": X[0]}), device(), **options)


def sums(executable):
    return all((result.outputs[0] == X.sum(0)).all() for result in executable.run_replicas([[row] for row in X]))


def test_executables_share_communicators_and_count_their_memory():
    first, second = summing(), summing()
    assert sums(first) and sums(second) and len(nccl_stand_in.links) == 4
    assert second.resident_bytes > 4 * nccl_stand_in.BYTES_A_RANK
    with pytest.raises(OutOfMemory):
        sums(summing(memory_limit=3 * nccl_stand_in.BYTES_A_RANK))


def test_freeing_communicators_leaves_the_threads_gpu_and_group_alone():
    executable = summing()
    assert sums(executable)
    with device().in_use(), collectives._grouped():
        del executable
        gc.collect()
        assert not nccl_stand_in.links and machine.current_gpu() == 0


def test_an_executable_connects_again_after_anothers_failure():
    sound = summing()
    assert sums(sound)
    with pytest.raises(BadInputs, match="no infeed"):
        sums(summing(after=INFEED))
    assert not nccl_stand_in.links
    assert sums(sound)


def test_an_abort_waits_for_a_thread_that_is_calling_the_communicator(monkeypatch):
    executable, start, is_calling = summing(), collectives.NcclCommunicator._start, threading.Event()

    def slow_or_failing(communicator, transfer, handle):
        if nccl_stand_in.links[handle.value].rank == 0:
            is_calling.wait(10)
            raise BadInputs("rank 0 fails")
        start(communicator, transfer, handle)
        is_calling.set()
        time.sleep(0.2)

    monkeypatch.setattr(collectives.NcclCommunicator, "_start", slow_or_failing)
    with pytest.raises(BadInputs, match="rank 0 fails"):
        sums(executable)
    assert not nccl_stand_in.links


def test_no_rank_goes_ahead_of_a_first_call(monkeypatch):
    complete, finished, seen = collectives.NcclCommunicator.complete, [], []

    def noting(communicator, transfers, offers):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)
        complete(communicator, transfers, offers)
        finished.append(communicator)

    def time_ms(action):
        action()
        seen.append(len(finished))
        return 0.0

    monkeypatch.setattr(collectives.NcclCommunicator, "complete", noting)
    monkeypatch.setattr(device(), "time_ms", time_ms)
    summing().run_replicas([[row] for row in X])
    assert seen[0] >= 4


def test_our_config_is_the_start_of_nccls():
    fields = nccl_stand_in.HEADER.partition("typedef struct ncclConfig_v")[2].partition("}")[0]
    names = [line.rpartition(" ")[2].strip("*;") for line in fields.splitlines() if line.endswith(";")]
    ours = [name for name, _ in nccl.Config._fields_]
    assert names[: len(ours)] == ours
