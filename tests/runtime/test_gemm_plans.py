"""Plans for GEMMs, and the choices of the tuner that all kinds share."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hlod_runtime import BadBundle, Bundle, Executable, open_device, program, tune_bundle
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.devices.gemm import UNTUNED
from hlod_runtime.devices.host import threads
from hlod_runtime.plans import allowances, comparison, timing
from hlod_runtime.plans.tuning import fastest
from hlod_runtime.problems import problems_in, work_of
from tests.runtime import programs
from tests.runtime.plans import Product, Store, make_free
from tests.runtime.programs import DEVICE_NAME

PRODUCT = Product()
FORMS = {
    "plain": PRODUCT,
    "transposed and added": Product(trans="TT", beta=2),
    "batched": Product("f16", batch=3, trans="NT"),
    "complex": Product("c64", trans="CN", beta=1),
    "relu": Product("bf16", epilogue="RELU_BIAS", beta=1),
    "gelu in f64": Product("f64", (40, 9, 20), epilogue="GELU_BIAS"),
}


class Watched:
    """Wraps a device's GEMM library and notes what it builds. `extra` adds an engine that takes no time."""

    EXTRA = Engine(77777, {})

    def __init__(self, extra=None):
        self.device, self.extra, self.built = open_device(DEVICE_NAME), extra, []
        self.real, self.plan_device, self.device.gemms = self.device.gemms, self.device.gemms.plan_device, self
        self.note_run = make_free(self.device)

    def candidates(self, gemm):
        return [UNTUNED, self.EXTRA] if self.extra else self.real.candidates(gemm)

    def build(self, gemm, engine):
        plan = self.real.build(gemm, UNTUNED if engine == self.EXTRA else engine)
        self.built.append(engine)
        if engine != self.EXTRA:
            return plan

        def bind(buffers, workspace):
            multiply = plan.bind(buffers, workspace)
            return lambda: (self.note_run(), self.extra(self.device, multiply, buffers["c"]))

        return SimpleNamespace(workspace_bytes=plan.workspace_bytes, bind=bind)


def tuned(store, product=PRODUCT, extra=None, **options):
    library = Watched(extra)
    return tune_bundle(product.bundle(), library.device, store, **options), library.device.plan_counters


def engines_of_a_run(bundle, store=None):
    library = Watched(lambda device, multiply, c: multiply())
    PRODUCT.check(Executable(bundle, library.device, store))
    assert library.device.plan_counters.candidates_timed == 0
    return library.built


def right(device, multiply, c):
    multiply()


@pytest.mark.parametrize("form", FORMS)
def test_every_candidate_gives_the_product(form, monkeypatch):
    monkeypatch.setattr(threads, "CORES", 3)
    product, device = FORMS[form], open_device(DEVICE_NAME)
    (gemm,) = filter(None, map(work_of, program.parse(product.bundle()).walk()))
    with device.in_use():
        engines = list(device.gemms.candidates(gemm))
    for engine in engines:
        plan = f"engine = {engine.id}, knob_ids = {list(engine.knobs)}, knob_values = {list(engine.knobs.values())}"
        body = f'{product.body()} {{{plan}, plan_device = "{device.gemms.plan_device}"}}'
        product.check(Executable(programs.bundle(body, product.buffers()), device))
    assert engines[0] == UNTUNED and device.plan_counters.hits == len(engines) - 1 > 1


@pytest.mark.parametrize("form", FORMS)
def test_tuning_rejects_no_right_candidate_and_a_second_worker_times_nothing(form, caplog):
    store = Store()
    (first, counters), (second, again) = tuned(store, FORMS[form]), tuned(store, FORMS[form])
    assert "wrong numbers" not in caplog.text and (counters.tunings, store.puts) == (1, 1)
    assert counters.candidates_timed > 1 and (again.candidates_timed, again.hits) == (0, 1)
    assert first.to_bytes() == second.to_bytes()


def test_a_plan_names_its_problem_and_the_default_wins_a_tie():
    tuned(store := Store(), FORMS["relu"])
    sizes = {"m": 140, "n": 70, "k": 80, "batch": 1, "ld": [144, 84, 144], "strides": [0, 0, 0]}
    form = {"trans_a": "N", "trans_b": "N", "tf32": False, "addend": True, "bias": True, "activation": "relu"}
    assert store.only["problem"] == {"kind": "gemm", "dtype": "bf16", "result_dtype": "bf16", **sizes, **form}
    assert (store.only["engine"], store.only["knobs"]) == UNTUNED


def test_a_run_uses_a_stored_plan_and_never_tunes():
    store = Store()
    assert engines_of_a_run(PRODUCT.bundle(), store) == [] and not store.plans
    tuned(store, extra=right)
    assert engines_of_a_run(PRODUCT.bundle(), store) == [Watched.EXTRA]
    tuned_without_it = PRODUCT.bundle(plan_device=open_device(DEVICE_NAME).plan_device)
    assert engines_of_a_run(tuned_without_it, store) == []


def test_a_run_reads_all_its_plans_from_the_store_at_once():
    store, reads = Store(), []
    store.get_many = lambda asked: reads.append(len(asked)) or [store.get(*each) for each in asked]
    body = " ".join(replace(PRODUCT, sizes=(140, 70, k)).body().removeprefix("%0 =") for k in (10, 20, 10, 80))
    bundle = programs.bundle(body, PRODUCT.buffers())
    listed = replace(bundle.manifest, problems=tuple(problems_in(program.parse(bundle))))
    Executable(replace(bundle, manifest=listed), open_device(DEVICE_NAME), store).run(list(PRODUCT.buffers().values()))
    assert reads == [3]


def test_a_plan_in_a_program_holds_on_its_own_device_and_library_only():
    bundle = Bundle.from_bytes(tuned(None, extra=right)[0].to_bytes())
    assert bundle.manifest.id != PRODUCT.bundle().manifest.id and engines_of_a_run(bundle) == [Watched.EXTRA]
    assert (
        engines_of_a_run(replace(bundle, program=bundle.program.replace('plan_device = "', 'plan_device = "old ')))
        == []
    )


@pytest.mark.parametrize("damage", [{"engine": 9}, {"engine": 1, "knobs": {"0": -1}}, {"knobs": {"tile": 1}}])
def test_a_refused_plan_falls_back_in_a_run_and_is_tuned_again_by_autotune(damage):
    tuned(store := Store())
    store.only.update(damage)
    assert engines_of_a_run(PRODUCT.bundle(), store) == []
    assert [tuned(store)[1].tunings for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "knobs", [(0, 0, 0, 0, 0), (999, 0, 0, 0, 0), (1, 3, 0, 0, 0), (1, 0, -4, 0, 0), (1, 0, 1, 1, 1)]
)
def test_the_host_refuses_a_split_that_it_cannot_make(knobs):
    (gemm,) = filter(None, map(work_of, program.parse(PRODUCT.bundle()).walk()))
    with pytest.raises(PlanRefused):
        open_device("host").gemms.build(gemm, Engine(1, dict(enumerate(knobs))))


def spoiling(at):
    return lambda device, multiply, c: (multiply(), device.fill(c.view(at % c.size, 4), 0x42000000)())


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("fault", [lambda *_: None, spoiling(0), spoiling(-4)], ids=["idle", "first", "last"])
def test_a_fast_candidate_with_wrong_numbers_is_never_chosen(fault, sampled, monkeypatch, caplog):
    monkeypatch.setattr(comparison, "RUN_LENGTH", 8 if sampled else comparison.RUN_LENGTH)
    tuned(store := Store(), extra=fault)
    assert store.only["engine"] == UNTUNED.id and "wrong numbers" in caplog.text


def test_a_gemm_that_does_not_fit_in_memory_is_left_untuned():
    bundle, counters = tuned(store := Store(), memory_limit=1000)
    assert (bundle, counters.tunings, store.plans) == (PRODUCT.bundle(), 0, {})


def test_a_deadline_that_has_passed_still_leaves_a_choice():
    assert tuned(None, seconds=1e-9)[1].candidates_timed == 2


def test_a_compute_type_that_does_not_fit_the_data_is_refused():
    body = PRODUCT.body().replace("COMPUTE_32F", "COMPUTE_64F")
    with pytest.raises(BadBundle, match="f32 is not multiplied in 64F"):
        programs.run(body, **PRODUCT.buffers())


@pytest.mark.parametrize(
    ("timings", "has_default", "chosen"),
    [
        ([[10, 10, 10], [9, 9, 30], [9.5, 9.5, 9.5]], True, 1),
        ([[10, 10, 10], [9.9, 9.9, 9.9]], True, 0),
        ([[10, 20, 20], [12, 12, 12]], True, 0),
        ([[10, 10, 10], [5, 11, 11]], True, 0),
        ([[10, 10, 10], [9.9, 9.9, 9.9]], False, 1),
    ],
    ids=["faster", "within the margin", "a noisy default", "one lucky run", "no default"],
)
def test_a_candidate_must_beat_the_default_beyond_noise(timings, has_default, chosen):
    assert fastest(timings, has_default=has_default) == chosen


def test_candidates_take_turns_and_the_hopeless_drop_out():
    device, order = open_device(DEVICE_NAME), []
    costs = {"default": 9.0, "best": 1.0, "near": 1.1, "slow": 2.0}
    plans = [
        SimpleNamespace(workspace_bytes=0, bind=lambda *_, name=name: lambda: order.append(name)) for name in costs
    ]
    device.time_ms = lambda action: (action(), costs[order[-1]])[1]
    with device.in_use():
        timings = timing.time_in_turns(device, plans, {}, float("inf"), keep_first=True)
    assert order[1:12] == [*costs, *reversed(costs), "default", "best", "near"]
    assert list(map(len, timings)) == [*[timing.MOST_ROUNDS] * 3, timing.FEWEST_ROUNDS]


def allowed(ms, convolutions=()):
    problems = [{"kind": "forward" if number in convolutions else "gemm", "m": number} for number in range(len(ms))]
    steps = [{"problem": number, "ms": each} for number, each in enumerate(ms)] + [{"problem": None, "ms": 1}]
    manifest = replace(PRODUCT.bundle().manifest, problems=problems, estimate={"ms": sum(ms) + 1, "by_step": steps})
    tunables = [SimpleNamespace(problem=each, default=UNTUNED if each["kind"] == "gemm" else None) for each in problems]
    return allowances.allowances(tunables, manifest, 60)


def test_the_budget_goes_where_the_estimate_says_that_the_time_goes():
    assert allowed([3, 1]) == [15 + 22.5, 15 + 7.5]
    assert [seconds is not None for seconds in allowed([0.01] * 20 + [1000])] == [True] * 11 + [False] * 9 + [True]
    many = allowed([0.01] + [1] * 30)
    assert many[0] is None and all(many[1:]) and sum(many[1:]) == pytest.approx(60)
    assert allowed([0] + [1] * 100, convolutions=[0])[0] == 2
