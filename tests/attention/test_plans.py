"""How a plan chooses between our attention kernel and a library's. The library here is NumPy, in the emulator."""

import numpy as np
import pytest

import hlod_compiler
from hlod_runtime import BadBundle, Bundle, Executable, open_device, tune_bundle
from hlod_runtime.devices.engines import PlanRefused
from hlod_worker.self_check.comparison import difference
from hlod_worker.self_check.programs.cudnn_attention import PROGRAMS
from hlod_worker.self_check.runner import check_program, prepare
from tests.runtime.attention import NumpyAttention
from tests.runtime.plans import Store, make_free

PADDED = PROGRAMS[1]


@pytest.fixture(scope="module")
def bundle():
    return hlod_compiler.build(prepare(PADDED, "sm_90")).bundle


def gpu(fault=lambda arrays: None, is_faster=True):
    device = open_device("emulator")
    favour = make_free(device)
    device.attention = NumpyAttention(lambda arrays: (fault(arrays), is_faster and favour()))
    return device


def run(bundle, device, store=None, **options):
    """Checks the answer, and returns how many of the library's calls a second run makes."""
    executable = Executable(bundle, device, store, **options)
    inputs = PADDED.draw_inputs(bundle.manifest.parameters[:-1], 0, 0)
    for _ in range(2):
        before = device.attention.calls if device.attention else 0
        output, _ = executable.run([*inputs, np.zeros(4, np.int32)]).outputs
        assert difference(output, *PADDED.answers([inputs], [], 0)) is None
    return device.attention.calls - before if device.attention else 0


@pytest.fixture(scope="module")
def tuned(bundle):
    """A store in which the library has won."""
    store = Store()
    assert run(bundle, gpu(), store) == 1
    return store


def test_a_first_run_tunes_and_the_next_worker_uses_its_plan(bundle, tuned):
    assert [tuned.only[field] for field in ("engine", "knobs", "device")] == [1, {}, NumpyAttention.plan_device]
    assert tuned.only["problem"] in bundle.manifest.problems
    assert run(bundle, other := gpu(), tuned) == 1 and other.plan_counters.tunings == 0


def test_a_library_that_is_no_faster_is_not_even_built_by_the_next_worker(bundle):
    assert run(bundle, first := gpu(is_faster=False), store := Store()) == 0
    assert (store.only["engine"], first.plan_counters.candidates_timed) == (0, 2)
    assert run(bundle, other := gpu(), store) == 0 and not other.attention.built


def skips_a_head(arrays):
    arrays["o"][:, 1] = 0


def hides_empty_rows(arrays):
    arrays["log_sum"][arrays["log_sum"] == -np.inf] = 0


def fails(_):
    raise PlanRefused("no such engine")


@pytest.mark.parametrize("fault", [skips_a_head, hides_empty_rows, fails])
def test_a_library_that_disagrees_or_fails_is_never_used(bundle, fault):
    assert run(bundle, gpu(fault), store := Store()) == 0 and store.only["engine"] == 0


def test_our_kernel_takes_over_from_a_call_that_fails_as_it_runs(bundle, tuned, caplog):
    assert run(bundle, gpu(fails), tuned) == 0 and caplog.text.count("in place of the library's") == 1


def test_without_the_library_nothing_is_tuned_or_stored(bundle):
    device, store = open_device("emulator"), Store()
    run(bundle, device, store)
    assert tune_bundle(bundle, device, store) is bundle and not store.plans


def test_our_kernel_runs_where_memory_is_too_short_for_tuning_or_for_a_workspace(bundle, tuned):
    limit = sum(argument.nbytes for argument in bundle.manifest.arguments) + 100
    assert run(bundle, gpu(), store := Store(), memory_limit=limit) == 0 and not store.plans
    assert run(bundle, gpu(), tuned, memory_limit=limit) == 0


def test_a_tuned_bundle_carries_its_plan_for_just_that_version_of_the_library(bundle, tuned):
    carried = Bundle.from_bytes(tune_bundle(bundle, gpu(), tuned).to_bytes())
    assert run(carried, device := gpu()) == 1 and device.plan_counters.tunings == 0
    newer = gpu(fails)
    newer.attention.plan_device += ", newer"
    assert run(carried, newer) == 0 and newer.plan_counters.tunings == 1
    run(carried, open_device("emulator"))


@pytest.mark.parametrize(
    ("old", "new"), [("own =", "other ="), ("q = [", "q = [9"), ("strides = [", "strides = [1, "), ("attention_r", "r")]
)
def test_an_unsound_op_is_a_bad_bundle(bundle, tuned, old, new):
    assert old in bundle.program
    with pytest.raises(BadBundle):
        run(Bundle(bundle.manifest, bundle.program.replace(old, new), bundle.files), gpu(), tuned)


def test_the_self_check_runs_the_library_even_if_it_is_slower_and_skips_one_that_tuning_rejects():
    device = gpu(is_faster=False)
    assert check_program(PROGRAMS[0], device)[0].status == "ok"
    assert [engine.id for engine in device.known_engines.values()] == [1]
    assert check_program(PROGRAMS[0], gpu(skips_a_head))[0].status == "skipped"
