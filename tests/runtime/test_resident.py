"""Arrays that stay on the device between runs."""

import numpy as np
import pytest

from hlod_runtime import BadInputs, DeviceMemory, OutOfMemory, ResidentExecutable, Stopped
from hlod_runtime.bundle import Argument, TensorSpec
from hlod_runtime.rendezvous import Rendezvous
from tests.runtime.programs import BUFFER, bundle, counted_loop, device, scal

LARGE = np.arange(8192, dtype=np.float32)
SPEC = TensorSpec.parse("f32[8192]")


def copy(target, source):
    return f"tfrt_gpu.mem.copy %{target}, %{source}, %stream, %ch : {BUFFER}, {BUFFER}\n"


def loaded(memory, text, *roles, owner="", takes=SPEC, gives=SPEC):
    """Loads a program on the buffers x, y and z. Each role is an argument's parameter and result."""
    signature = {
        "parameters": (takes,),
        "results": (gives,),
        "arguments": tuple(Argument(takes.nbytes, *r) for r in roles),
    }
    buffers = dict.fromkeys("xyz"[: len(roles)], LARGE)
    return ResidentExecutable(bundle(text, buffers, **signature), memory, owner=owner)


def copying(memory, **specs):
    return loaded(memory, copy("y", "x"), (0, None), (None, 0), **specs)


def put(memory, array=LARGE, spec=SPEC):
    with memory.device.in_use():
        return memory.put(spec, array)


def read(memory, array):
    with memory.device.in_use():
        return memory.read(array)


@pytest.fixture
def memory():
    return DeviceMemory(device())


def test_a_donated_array_is_updated_where_it_lies_and_another_is_left_alone(memory):
    doubling, first = loaded(memory, scal(2), (0, 0)), put(memory, LARGE + 1)
    array = doubling.run([first], keep=[0]).kept[0]
    address = array.buffer.address
    for _ in range(5):
        old, array = array, doubling.run([array], donate=[0], keep=[0]).kept[0]
    assert (read(memory, first)[0], read(memory, array)[0]) == (1, 64)
    assert (array.buffer.address, doubling.times_bound) == (address, 1)
    with pytest.raises(BadInputs, match="donated"):
        doubling.run([old], fetch=[0])


def test_repeats_do_not_step_a_donated_array_again(memory):
    doubling = loaded(memory, scal(2), (0, 0))
    result = doubling.run([put(memory, LARGE + 1)], donate=[0], keep=[0], repeat=3, profile=True)
    assert (read(memory, result.kept[0])[0], list(result.kernel_ms)) == (2, ["blas.scal"])


def test_a_loop_that_does_not_donate_comes_back_to_the_same_bindings(memory):
    executable, array = copying(memory), put(memory)
    for _ in range(20):
        old, array = array, executable.run([array], keep=[0]).kept[0]
        memory.release(old)
    assert executable.times_bound == 3
    np.testing.assert_array_equal(read(memory, array), LARGE)
    memory.release(array)
    executable.close()
    assert memory.used == 0


def test_arrays_that_keep_moving_are_copied_and_not_bound(memory):
    executable = copying(memory)
    results = [executable.run([put(memory, LARGE + n)], keep=[0]).kept[0] for n in range(20)]
    assert executable.times_bound == 5
    assert [read(memory, each)[0] for each in results] == list(range(20))


def test_an_array_in_another_layout_is_rearranged(memory):
    rows, columns = (TensorSpec.parse(f"f32[64,128]{layout}") for layout in ("{1,0}", "{0,1}"))
    array = put(memory, LARGE.reshape(64, 128), rows)
    result = copying(memory, takes=columns, gives=columns).run([array], fetch=[0])
    np.testing.assert_array_equal(result.fetched[0], LARGE.reshape(64, 128))
    with pytest.raises(BadInputs, match=r"input 0 must be f32\[8192\], but is f32\[64,128\]"):
        copying(memory).run([array])


def test_scratch_is_shared_but_never_shows_another_owners_bytes(memory):
    roles, secret = ((0, None), (None, 0), (None, None)), np.full(8192, 7, np.float32)
    loaded(memory, copy("z", "x") + copy("y", "z"), *roles, owner="one").run([secret])

    def left_over(owner):
        return loaded(memory, copy("y", "z"), *roles, owner=owner).run([LARGE], fetch=[0]).fetched[0]

    assert (left_over("one") == 7).all()
    assert not (left_over("other") == 7).any()


def test_a_run_past_the_limit_consumes_nothing():
    memory = DeviceMemory(device(), limit=SPEC.nbytes + 100)
    array = put(memory)
    with pytest.raises(OutOfMemory):
        loaded(memory, copy("y", "x"), (0, 0), (None, None)).run([array], donate=[0], keep=[0])
    np.testing.assert_array_equal(read(memory, array), LARGE)


def test_stopping_a_run_that_has_ended_does_not_cut_short_the_next_ones_loop(memory, monkeypatch):
    body, loop = counted_loop("body", 5, scal(2))
    executable, one = ResidentExecutable(bundle(loop, {"x": LARGE[1:2]}, body), memory), LARGE[1:2]
    executable.run([one], rendezvous=(earlier := Rendezvous(1)))
    time_ms = memory.device.time_ms
    monkeypatch.setattr(memory.device, "time_ms", lambda action: earlier.fail(Stopped()) or time_ms(action))
    assert executable.run([one], fetch=[0]).fetched[0] == 32
    with pytest.raises(Stopped):
        executable.run([one], rendezvous=earlier)
