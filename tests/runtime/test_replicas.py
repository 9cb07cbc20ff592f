"""Collectives, and runs whose replicas do not agree."""

import numpy as np
import pytest

from hlod_runtime import BadInputs, DeviceUnavailable, Executable
from hlod_runtime.dtypes import DTYPES
from tests.runtime.programs import BUFFER, CARRIED, CHAIN, bundle, counted_loop, device, function, needs_replicas, scal

pytestmark = needs_replicas(4)
X = np.arange(1, 33, dtype=np.float32).reshape(4, 8)  # a row for each replica


def collective(ops, groups="[]"):
    return f"%ccl = tfrt_gpu.ccl.group %context, {groups} {ops} tfrt_gpu.ccl.execute %stream, %ccl, %ch"


def run_all(body, size=8, x=X, functions="", **options):
    """Each replica's y."""
    y = np.full(size, 99, x.dtype)
    executable = Executable(bundle(body, {"x": x[0], "y": y}, functions), device())
    return np.stack([result.outputs[1] for result in executable.run_replicas([[row, y] for row in x], **options)])


@pytest.mark.parametrize(("name", "reduce"), [("Sum", np.sum), ("Prod", np.prod), ("Min", np.min), ("Max", np.max)])
@pytest.mark.parametrize(("type", "dtype"), [("Float32", "f32"), ("Bfloat16", "bf16"), ("Int8", "s8")])
def test_all_reduce(name, reduce, type, dtype):
    x = (X % 5 - 1).astype(DTYPES[dtype])
    y = run_all(collective(f"tfrt_gpu.ccl.all_reduce %ccl, %x, %y, nccl{type}, nccl{name}, %ch"), x=x, repeat=2)
    assert (y == reduce(X % 5 - 1, axis=0)).all()


def test_uneven_groups_reduce_in_place():
    body = collective("tfrt_gpu.ccl.all_reduce %ccl, %x, %x, ncclFloat32, ncclSum, %ch", "[[2, -1, -1], [3, 0, 1]]")
    y = run_all(f"{body} tfrt_gpu.mem.copy %y, %x, %stream, %ch : {BUFFER}, {BUFFER}")
    assert (y[2] == X[2]).all() and (y[[0, 1, 3]] == X[[0, 1, 3]].sum(0)).all()


def test_ranks_follow_the_order_of_the_group():
    order = [3, 1, 0, 2]
    gathered = run_all(collective("tfrt_gpu.ccl.all_gather %ccl, %x, %y, ncclUint8, %ch", [order]), 32)
    assert (gathered == X[order].ravel()).all()
    scattered = run_all(collective("tfrt_gpu.ccl.reduce_scatter %ccl, %x, %y, ncclFloat32, ncclSum, %ch", [order]), 2)
    assert (scattered[order].ravel() == X.sum(0)).all()
    swapped = run_all(collective("tfrt_gpu.ccl.all_to_all %ccl, %x, %y, ncclFloat32, %ch", [order]))
    assert (swapped[order] == X[order].reshape(4, 4, 2).swapaxes(0, 1).reshape(4, 8)).all()


def test_permute_gives_zeros_to_a_replica_that_receives_nothing():
    y = run_all(collective("tfrt_gpu.ccl.permute %ccl, %x, %y, ncclFloat32, [[0, 1], [1, 2], [3, 3]], %ch"))
    assert (y == [0 * X[0], X[0], X[1], X[3]]).all()


def test_messages_pair_up_by_rank():
    ops = "".join(
        f"""%from{peer} = tfrt_gpu.mem.view %x, ui64({16 * peer}), ui64(16)
            %to{peer} = tfrt_gpu.mem.view %y, ui64({16 * peer}), ui64(16)
            tfrt_gpu.ccl.send %ccl, %from{peer}, i32({peer}), ncclFloat32, %ch
            tfrt_gpu.ccl.recv %ccl, %to{peer}, i32({peer}), ncclFloat32, %ch """
        for peer in range(2)
    )
    y = run_all(collective(ops, "[[0, 1], [2, 3]]"))
    assert (y == X.reshape(2, 2, 2, 4).swapaxes(1, 2).reshape(4, 8)).all()


def test_each_replica_knows_its_id():
    assert run_all("tfrt_gpu.replica_id %stream, %y, %ch", 1, X.astype(np.uint32)).ravel().tolist() == [0, 1, 2, 3]


SUM = collective("tfrt_gpu.ccl.all_reduce %ccl, %x, %x, ncclFloat32, ncclSum, %ch")
ENDLESS_BODY, ENDLESS = counted_loop("endless", 2**62, scal(1))
INFEED = 'tfrt_gpu.infeed %stream, %x, %ch {shape = "f32[8]{0}"}'


def diverging(first, others):
    """Replica 0 does one thing, and the others another."""
    body = f"""
        tfrt_gpu.replica_id %stream, %y, %ch
        %id = tfrt_gpu.mem.load %y, %ch : i32
        tfrt.case %id [@first, @others] (%ch, %stream, %x) : ({CARRIED}) -> ({CHAIN})"""
    return body, ENDLESS_BODY + function("first", ["x"], first) + function("others", ["x"], others)


@pytest.mark.parametrize(
    ("first", "others", "message"),
    [
        (INFEED, SUM, "no infeed tensor is left"),
        (SUM, INFEED, "no infeed tensor is left"),
        (ENDLESS, INFEED, "no infeed tensor is left"),
        ("", SUM, "1, 2, 3 would wait for ever"),
        (SUM, SUM.replace("[]", "[[1, 0, 2, 3]]"), "0, 1, 2, 3 would wait for ever"),
        (SUM, SUM.replace("Sum", "Max"), "all_reduce (sum|max) of 32 bytes of f32 met another's all_reduce"),
    ],
    ids=["first fails", "others fail", "one loops", "one leaves", "other groups", "other reductions"],
)
def test_replicas_that_disagree_fail_and_do_not_hang(first, others, message):
    body, functions = diverging(first, others)
    with pytest.raises(BadInputs, match=message):
        run_all(body, functions=functions)


def test_an_executable_runs_again_after_a_failure_and_with_another_count():
    executable = Executable(bundle(f"{INFEED} {SUM}", {"x": X[0]}), device())
    with pytest.raises(BadInputs):
        executable.run_replicas([[X[0]]] * 4)
    for count in (4, 1, 3):
        results = executable.run_replicas([[X[0]]] * count, infeed=[X[1]])
        assert [result.outputs[0].tolist() for result in results] == [(count * X[1]).tolist()] * count


def test_the_replica_count_must_fit_the_program_and_the_device():
    with pytest.raises(BadInputs, match="runs on 4 replicas, but inputs were given for 1"):
        Executable(bundle("", {"x": X[0]}, replicas=4), device()).run([X[0]])
    with pytest.raises(BadInputs, match="do not divide up this run's 4 replicas"):
        run_all(SUM.replace("[]", "[[0, 1], [2, 7]]"))
    with pytest.raises(DeviceUnavailable, match="1000"):
        Executable(bundle("", {}), device()).run_replicas([[]] * 1000)
