"""Plans for kernels, which take the compiler and the runtime together. These tests need no service."""

import jax.numpy as jnp
import numpy as np
import pytest

import hlod
import hlod_compiler as compiler
from benchmarks.compiling import KernelCache
from hlod_ir.diagnostics import Diagnostic, InvalidModule, Location
from hlod_runtime import Executable, open_device, random_inputs
from hlod_worker import tuning
from hlod_worker.tuning import ModuleTuner, configs_of
from tests.runtime.plans import Store, make_free
from tests.service.programs import product_and_softmax
from tests.support import assert_same, hlo_of, normal

SOFTMAX = product_and_softmax()


class Worker:
    """Tunes a module on a device that knows no plans, as a new process would, and counts what it compiles."""

    kernels = KernelCache()

    def __init__(self, monkeypatch, text=SOFTMAX, device="host"):
        self.text, self.device, self.builds, self.variants = text, open_device(device), 0, []
        self.untuned = self.build({})
        self.builds = 0
        monkeypatch.setattr(tuning, "compile_variant", self.compile_variant)

    def build(self, configs):
        self.builds += 1
        prepared = compiler.prepare(self.text, compiler.Options(self.device.target))
        return compiler.build(prepared, self.kernels, None, configs)

    def compile_variant(self, kernel, config, cache):
        self.variants.append(config)
        return compiler.compile_variant(kernel, config, cache)

    def favour(self, config):
        """Makes this config of the module's one kernel take no time."""
        (kernel,), note_run, load_kernel = self.untuned.tunable, make_free(self.device), self.device.load_kernel
        names, launch = {each.name for each in kernel.variant(config, self.kernels).launches}, self.device.launch

        def noting(function, sizes):
            action = launch(function[1], sizes)
            return (lambda: (note_run(), action())) if function[0] in names else action

        self.device.load_kernel = lambda files, path, name: (name, load_kernel(files, path, name))
        self.device.launch = noting

    def tune(self, store, seconds=60):
        bundle = self.untuned.bundle
        return ModuleTuner(bundle.manifest.problems, self.device, store, self.kernels).tune(bundle, self.build, seconds)

    def assert_same_results(self, tuned):
        inputs, device = random_inputs(tuned.manifest), open_device(self.device.name)
        assert_same(*(Executable(bundle, device).run(inputs).outputs for bundle in (tuned, self.untuned.bundle)), 1e-4)


def kernel_plan(store):
    (plan,) = (plan for plan in store.plans.values() if plan["problem"]["kind"] == "kernel")
    return plan


def test_the_fastest_config_is_stored_and_built_into_the_bundle(monkeypatch, device, caplog):
    worker, store = Worker(monkeypatch, product_and_softmax(4), device), Store()
    (kernel,) = worker.untuned.tunable
    worker.favour(fastest := kernel.configs[1])
    tuned = worker.tune(store, 1e-9)
    assert (kernel_plan(store)["knobs"], kernel_plan(store)["device"]) == (fastest, worker.device.hardware)
    assert configs_of(tuned) == {kernel.problem["digest"]: fastest} and "wrong numbers" not in caplog.text
    assert [each.name for each in tuned.manifest.kernels] == [each.name for each in kernel.variant(fastest).launches]
    worker.assert_same_results(tuned)

    later = Worker(monkeypatch, worker.text, device)
    expected_id = ModuleTuner(tuned.manifest.problems, later.device, store).id_with_known_plans(
        later.untuned.bundle.manifest.key
    )
    assert later.tune(store).to_bytes() == tuned.to_bytes() and tuned.manifest.id == expected_id
    assert (later.variants, later.builds, later.device.plan_counters.candidates_timed) == ([], 1, 0)


def test_the_default_config_wins_a_tie_and_gives_the_same_bundle_every_time(monkeypatch):
    worker, store = Worker(monkeypatch), Store()
    make_free(worker.device)
    tuned, (kernel,) = worker.tune(store), worker.untuned.tunable
    assert worker.variants == kernel.configs and kernel_plan(store)["knobs"] == kernel.configs[0]
    assert tuned.files == worker.untuned.bundle.files
    assert Worker(monkeypatch).tune(store).to_bytes() == tuned.to_bytes()


def test_a_stored_config_that_is_no_longer_a_candidate_is_tuned_again(monkeypatch):
    Worker(monkeypatch).tune(store := Store(), 1e-9)
    kernel_plan(store)["knobs"]["lanes"] = 3
    worker = Worker(monkeypatch)
    worker.assert_same_results(worker.tune(store, 1e-9))
    assert worker.device.plan_counters.tunings == 1 and kernel_plan(store)["knobs"] in worker.untuned.tunable[0].configs


@pytest.mark.parametrize("fault", ["skips a block", "does not compile"])
def test_a_config_with_a_fault_is_never_chosen(monkeypatch, fault):
    worker, store = Worker(monkeypatch, product_and_softmax(2048)), Store()
    (kernel,) = worker.untuned.tunable
    worker.favour(faulty := kernel.configs[1])

    def compile_variant(kernel, config, cache):
        variant = compiler.compile_variant(kernel, config, cache)
        if config == faulty and fault == "does not compile":
            raise InvalidModule([Diagnostic(Location(1, 1), "too large")])
        return variant._replace(launches=[x._replace(blocks=x.blocks - (config == faulty)) for x in variant.launches])

    monkeypatch.setattr(tuning, "compile_variant", compile_variant)
    worker.tune(store, 1e-9)
    assert kernel_plan(store)["knobs"] == kernel.configs[0]


ROWS = np.arange(16, dtype=np.int32)
KERNELS = {
    "needs positive numbers": (lambda x: jnp.log(x).sum(axis=1), normal(16, 256)),
    "sorts its results in place": (lambda x: jnp.argsort(x, axis=1), normal(1, 4096)),
    "adds to its result": (lambda table, rows, x: table.at[rows].add(x), normal(40, 256), ROWS, normal(16, 256)),
    "reads indices and gives integers": (lambda table, rows: jnp.argmax(table[rows], axis=1), normal(40, 256), ROWS),
    "sums halves": (lambda x: x.sum(axis=0), normal(96, 128, dtype=jnp.bfloat16)),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_right_config_is_rejected_whatever_the_kernel_reads_and_writes(monkeypatch, caplog, kernel):
    worker = Worker(monkeypatch, hlo_of(*KERNELS[kernel]), "emulator")
    worker.tune(None, 1e-9)
    assert worker.device.plan_counters.candidates_timed == 2 * len(worker.untuned.tunable) > 0
    assert "wrong numbers" not in caplog.text


def test_the_stages_of_a_tuned_executable_show_its_tuned_kernels(settings_for, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOD_DATA", str(tmp_path))
    monkeypatch.setenv("HLOD_DEVICE", "host")
    (kernel,) = Worker(monkeypatch).untuned.tunable
    fields = {"workspace_bytes": 0, "time_ms": 1, "tuned_at": "2026-01-01T00:00:00Z", "engine": 0}
    plan = {"problem": kernel.problem, "device": open_device("host").hardware, "knobs": kernel.configs[1], **fields}
    with hlod.Client() as client:
        client.import_plans([plan])
        tuned = client.compile(SOFTMAX, autotune=True)
        (name,) = (each.name for each in tuned.kernels)
        assert name not in kernel.kernel_names and name in tuned.ir("llvm")
        assert hlod.load(tuned.bundle()).options.autotune
