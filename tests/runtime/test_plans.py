"""The plan cache and tuning, on convolutions."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from hlod_ir.types import strides_of
from hlod_runtime import Bundle, DeviceUnavailable, Executable, OutOfMemory, open_device, tune_bundle
from hlod_runtime.devices.convolution import Convolution, TensorLayout
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.plans.convolution_reference import Reference
from tests.runtime.convolutions import Case
from tests.runtime.plans import Store, make_free
from tests.runtime.programs import DEVICE_NAME, bundle

CASE = Case()


@pytest.fixture
def store():
    return Store()


def worker(store, case=CASE, program=None, device=None):
    """Runs it on a device that knows no plans, as another process would, and gives that device's counters."""
    device = device or open_device(DEVICE_NAME)
    case.check(Executable(program or case.bundle(), device, store))
    return device.plan_counters


def test_a_stored_plan_spares_the_next_worker_all_timing(store):
    first, second = worker(store), worker(store)
    assert (first.hits, first.tunings) == (0, 1) and first.candidates_timed > 1
    assert (second.hits, second.tunings, second.candidates_timed, store.puts) == (1, 0, 0, 1)
    assert set(store.only) == {"problem", "device", "engine", "knobs", "workspace_bytes", "time_ms", "tuned_at"}
    assert store.only["problem"]["x"] == {"dtype": "f32", "dims": [3, 4, 9, 11], "strides": [396, 1, 44, 4]}


def test_a_process_remembers_plans_until_it_is_told_to_forget():
    device = open_device(DEVICE_NAME)
    assert [worker(None, device=device).tunings for _ in range(2)] == [1, 1]
    device.forget_plans()
    assert worker(None, device=device).tunings == 2


def test_workers_that_race_tune_once_and_give_the_same_bits(store):
    both_missed, tuning = threading.Barrier(2), store.tuning
    store.tuning = lambda problem, device: (both_missed.wait(60), tuning(problem, device))[1]
    devices = [open_device(DEVICE_NAME) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda device: CASE.result(Executable(CASE.bundle(), device, store)), devices)
    assert sorted(device.plan_counters.tunings for device in devices) == [0, 1]
    assert (store.puts, first.tobytes()) == (1, second.tobytes())


def test_another_device_or_problem_is_a_miss(store):
    worker(store)
    newer = open_device(DEVICE_NAME)
    newer.plan_device += " and a half"
    assert worker(store, device=newer).tunings == 1
    assert worker(store, replace(CASE, layout="first")).tunings == 1
    assert len(store.plans) == 3


@pytest.mark.parametrize(
    "damage", [{"engine": 99999}, {"knobs": {"0": 1 << 40}}, {"knobs": {"tile": 1}}, {"knobs": None}, {"engine": None}]
)
def test_a_refused_or_damaged_plan_is_tuned_again(store, damage):
    worker(store)
    store.only.update(damage)
    assert worker(store).tunings == 1
    assert (worker(store).tunings, store.puts) == (0, 2)


class Sabotaged:
    """A library with one more engine, which takes no time and spoils the result as `spoil` does."""

    ENGINE = Engine(77777, {})

    def __init__(self, device, spoil, alone=False):
        self.device, self.real, self.spoil, self.alone = device, device.convolutions, spoil, alone
        device.convolutions, self.note_run = self, make_free(device)

    def candidates(self, convolution):
        for engine in self.real.candidates(convolution):
            with suppress(PlanRefused):
                self.plan, self.written = self.real.build(convolution, engine), convolution.written
                self.workspace_bytes = self.plan.workspace_bytes
                return [self.ENGINE] if self.alone else [self.ENGINE, engine, self.ENGINE]
        return []

    def build(self, convolution, engine):
        return self if engine == self.ENGINE else self.real.build(convolution, engine)

    def bind(self, buffers, workspace):
        self.convolve, self.output, self.buffers = self.plan.bind(buffers, workspace), buffers[self.written], buffers
        return self.run

    def run(self):
        self.note_run()
        self.spoil(self)


def spoil_the_last_element(engine):
    engine.convolve()
    engine.device.clear(engine.output.view(engine.output.size - 4, 4))()


@pytest.mark.parametrize("spoil", [lambda engine: None, spoil_the_last_element], ids=["writes nothing", "one element"])
@pytest.mark.parametrize("kind", ["forward", "backward_input", "backward_filter"])
def test_a_fast_candidate_with_wrong_numbers_is_never_stored(store, spoil, kind):
    device = open_device(DEVICE_NAME)
    Sabotaged(device, spoil)
    worker(store, Case(kind), device=device)
    assert store.only["engine"] != Sabotaged.ENGINE.id


def rewriting(case, change):
    """Returns a fault that changes the right result, as an array of the logical shape."""

    def spoil(engine):
        engine.convolve()
        order, data = case.order(case.written), engine.device.read(engine.output)
        stored = data.view(DTYPES[case.dtype]).reshape([case.dims[case.written][axis] for axis in order])
        change(stored.transpose(np.argsort(order)))
        engine.device.write(engine.output, data)

    return spoil


def reading_wrongly(case, name, change):
    """Returns a fault that convolves a changed input, as an engine that reads the wrong place would."""

    def spoil(engine):
        buffer, order = engine.buffers[name], case.order(name)
        right, data = engine.device.read(buffer), engine.device.read(buffer)
        stored = data.view(DTYPES[case.dtype]).reshape([case.dims[name][axis] for axis in order])
        change(stored.transpose(np.argsort(order)))
        engine.device.write(buffer, data)
        engine.convolve()
        engine.device.write(buffer, right)

    return spoil


def taking(target, source=None):
    """Returns a change that gives a part of an array the values of another part, or zeros."""
    return lambda array: array.__setitem__(target, 0 if source is None else array[source])


def leave_one_element_unwritten(engine):
    element = engine.output.view(engine.output.size // 6 * 2, 2)
    before = engine.device.read(element)
    engine.convolve()
    engine.device.write(element, before)


# Too large to be read back whole, and in the type with the widest tolerance.
LARGE = Case(dtype="bf16", batch=9, inputs=32, outputs=40, image=(14, 15), taps=(3, 3), padding=(1, 1))
KINDS = {kind: replace(LARGE, kind=kind) for kind in ("forward", "backward_input", "backward_filter")}
FUSED = replace(LARGE, scales=(0.5, 2), relu=True)
FIRST = replace(LARGE, layout="first")
AT = np.s_
FAULTS = {
    "the last column": (LARGE, rewriting(LARGE, taking(AT[..., -1], AT[..., -2]))),
    "the first row, channels first": (FIRST, rewriting(FIRST, taking(AT[:, :, 0], AT[:, :, 1]))),
    "a corner": (LARGE, rewriting(LARGE, taking(AT[..., 0, -1]))),
    "one feature": (LARGE, rewriting(LARGE, taking(AT[:, 21], AT[:, 20]))),
    "one element unwritten": (LARGE, leave_one_element_unwritten),
    "one tap": (LARGE, reading_wrongly(LARGE, "w", taking(AT[..., 2, 1]))),
    "one input feature": (LARGE, reading_wrongly(LARGE, "x", taking(AT[:, -1]))),
    "one feature's bias": (FUSED, reading_wrongly(FUSED, "bias", taking(AT[:, 7], AT[:, 8]))),
    "one image's side input": (FUSED, reading_wrongly(FUSED, "z", taking(AT[5], AT[4]))),
    **{
        f"{what}, {kind}": (case, reading_wrongly(case, "x" if kind == "forward" else "y", change))
        for kind, case in KINDS.items()
        for what, change in {"one image": taking(AT[5], AT[4]), "a border": taking(AT[:, :, -1])}.items()
    },
}


def tune_alone(case, spoil):
    device = open_device(DEVICE_NAME)
    Sabotaged(device, spoil, alone=True)
    tune_bundle(case.bundle(), device)
    return device.plan_counters


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sample_of_a_large_result_shows_an_engines_usual_faults(fault):
    with pytest.raises(DeviceUnavailable, match="wrong numbers"):
        tune_alone(*FAULTS[fault])


WINDOW = {"image": (23, 29), "groups": 2, "stride": (2, 3), "padding": (3, 1), "dilation": (2, 1), "reversed": True}
SOUND = [
    *(replace(case, layout=layout) for case in [*KINDS.values(), FUSED] for layout in ("first", "last")),
    *(replace(case, dtype="f64", layout="first", **WINDOW) for case in KINDS.values()),
]


@pytest.mark.parametrize("case", SOUND, ids=lambda case: f"{case.kind} {case.dtype} {case.layout} {case.scales}")
def test_a_sample_of_a_large_result_passes_a_right_engine(case):
    assert tune_alone(case, rewriting(case, lambda array: None)).tunings == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_hosts_part_in_a_trial_does_not_grow_with_the_tensors(kind):
    def nhwc(*dims):
        return TensorLayout("bf16", dims, strides_of(dims, (1, 3, 2, 0)))

    image = nhwc(256, 512, 128, 128)  # 4 GiB
    tracemalloc.start()
    trial = Reference(Convolution(kind, image, nhwc(512, 512, 3, 3), image, (1, 1), (1, 1), (1, 1)))
    blocks = [pattern.block().size for pattern in trial.inputs.values()]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 20 and sum(blocks) < 1 << 20 and trial.sample.offsets.size < 5000


def test_a_fast_candidate_with_right_numbers_wins(store):
    device = open_device(DEVICE_NAME)
    Sabotaged(device, lambda engine: engine.convolve())
    worker(store, device=device)
    assert store.only["engine"] == Sabotaged.ENGINE.id


def test_nothing_is_stored_when_no_candidate_is_right(store):
    device = open_device(DEVICE_NAME)
    Sabotaged(device, spoil_the_last_element, alone=True)
    with pytest.raises(DeviceUnavailable, match="wrong numbers"):
        worker(store, device=device)
    assert not store.plans


def test_tuning_keeps_to_the_memory_limit(store):
    with pytest.raises(OutOfMemory):
        tune_bundle(CASE.bundle(), open_device(DEVICE_NAME), store, memory_limit=1000)
    assert not store.plans


def test_plans_written_into_a_bundle_hold_on_their_own_device_only(store):
    plain = CASE.bundle()
    tuned = Bundle.from_bytes(tune_bundle(plain, open_device(DEVICE_NAME), store).to_bytes())
    knobs = {int(knob): value for knob, value in store.only["knobs"].items()}
    assert f"10, {store.only['engine']}, {sorted(knobs)}, {[knobs[knob] for knob in sorted(knobs)]}" in tuned.program
    assert tuned.manifest.id != plain.manifest.id
    assert tune_bundle(plain, open_device(DEVICE_NAME), store).to_bytes() == tuned.to_bytes()
    assert worker(None, program=tuned).candidates_timed == 0
    foreign = replace(tuned, manifest=replace(tuned.manifest, plan_device="another"))
    assert worker(None, program=foreign).tunings == 1


def test_an_engine_that_the_library_refuses_in_a_program_is_looked_up():
    device = open_device(DEVICE_NAME)
    program = CASE.bundle("99999, [], []", plan_device=device.plan_device)
    assert worker(None, program=program, device=device).tunings == 1


def test_a_bundle_with_nothing_to_tune_keeps_its_id(store):
    plain = bundle("", {})
    assert tune_bundle(plain, open_device(DEVICE_NAME), store) is plain
