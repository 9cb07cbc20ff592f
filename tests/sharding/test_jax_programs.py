"""Programs from shard_map and pmap, and those that XLA has partitioned, give XLA:CPU's results."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hlod
from hlod_runtime import BadInputs, Executable, shards
from hlod_runtime.bundle import Bundle
from tests.support import assert_same, compile_bundle, device_named, executable, lower, run

ROOT = Path(__file__).parents[2]
IN_BOTH_SPELLINGS = ["four axes", "two maps with work between", "odd arrays"]
NAMES = [
    *IN_BOTH_SPELLINGS,
    *(f"{name}, by GSPMD" for name in IN_BOTH_SPELLINGS),
    *("every collective", "maps in control flow", "nested", "no inputs", "copies that differ"),
    *("pmap", "pmap with no name", "sharded update", "donated", "unreduced"),
]


def in_process(store):
    """Returns the environment of a process whose client uses no service, and a store of its own."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("HLOD_")}
    return others | {"HLOD_DATA": str(store), "HLOD_DEVICE": "host"}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharding") / "cases"
    environment = in_process(path.parent / "store")
    subprocess.run([sys.executable, "-m", "tests.sharding.programs", path], cwd=ROOT, env=environment, check=True)
    return pickle.loads(path.read_bytes())


@pytest.fixture
def client(monkeypatch, tmp_path):
    monkeypatch.delenv("HLOD_SERVER", raising=False)
    monkeypatch.setenv("HLOD_DATA", str(tmp_path))
    monkeypatch.setenv("HLOD_DEVICE", "host")
    with hlod.Client() as client:
        yield client


@pytest.mark.parametrize("name", NAMES)
def test_whole_arrays_in_and_out(cases, name):
    text, inputs, expected = cases[name]
    assert_same(run(text, inputs), expected)


@pytest.mark.parametrize("options", [{"device": "emulator"}, {"optimize": False}], ids=str)
@pytest.mark.parametrize("name", ["two maps with work between", "maps in control flow"])
def test_emulated_and_unoptimised(cases, name, options):
    text, inputs, expected = cases[name]
    assert_same(run(text, inputs, **options), expected)


def test_printed_stages_and_bundles_keep_the_shardings(cases):
    text, inputs, expected = cases["two maps with work between"]
    assert_same(run(lower(text, "lmhlo", "host"), inputs, language="lmhlo"), expected)
    bundle = Bundle.from_bytes(compile_bundle(text).to_bytes())
    assert_same(Executable(bundle, device_named("host")).run(inputs).outputs, expected)


def test_a_module_printed_before_it_is_partitioned_compiles_again(cases, client):
    text, inputs, expected = cases["nested"]
    assert_same(run(client.lower(text, "hlo", after="inline"), inputs), expected)


def test_an_update_outside_the_map_keeps_the_weights_in_shards_and_in_place(cases):
    text = cases["donated"][0]
    manifest = compile_bundle(text).manifest
    assert [spec.shape for spec in (*manifest.parameters, *manifest.results)] == [(4, 4), (1, 12), (4, 4), ()]
    assert (0, 0) in [(argument.parameter, argument.result) for argument in manifest.arguments]
    assert lower(text, "tfrt_gpu", "host").count("ccl.all_gather") == 1  # the function's own


def test_callers_see_whole_arrays_and_the_number_of_devices(cases, client):
    text, inputs, expected = cases["four axes"]
    compiled = client.compile(text)
    for each in (compiled, hlod.load(compiled.bundle())):
        assert (each.devices, each.warnings) == (12, [])
        assert [each.parameters[0].shape, each.results[0].shape] == [[6, 12], [3, 12]]
        assert_same(each(*inputs), expected)
    assert compiled.run("random").outputs[0].shape == (3, 12)
    with pytest.raises(hlod.InvalidInputs, match="takes whole arrays"):
        compiled.run(replica_inputs=[inputs] * 12)
    with pytest.raises(BadInputs, match=r"must be f32\[6,12\], but is f32\[1,6\]"):
        executable(text).run([inputs[0][:1, :6]])


def test_a_partitioned_module_takes_each_devices_inputs(cases):
    text, inputs, expected = cases["partitioned"]
    for result, wanted in zip(executable(text).run_replicas(inputs), expected, strict=True):
        assert_same(result.outputs, wanted)


def test_a_module_that_only_states_shardings_runs_on_one_device_and_says_so(cases, client):
    text, inputs, expected = cases["only shardings"]
    compiled = client.compile(text)
    (warning,) = compiled.warnings
    assert compiled.devices == 1 and "compiled for one device" in warning.message
    assert_same(compiled(*inputs), expected)


def test_jit_takes_its_own_results_on_an_explicit_mesh(cases):
    ours, theirs = cases["fed back"]
    assert_same([ours, *cases["fed back in a context"]], [theirs] * 3)


@pytest.mark.parametrize("name", ["odd arrays", "copies that differ", "no inputs", "pmap", "every collective"])
def test_a_context_takes_and_gives_whole_arrays(cases, client, name):
    text, inputs, expected = cases[name]
    with client.context() as context:
        compiled = context.compile(text)
        assert_same(context.run(compiled, inputs, keep=()), expected)
        kept = context.run(compiled, [client.upload(each) for each in inputs])
        assert [each.shape for each in kept] == [each.shape for each in expected]
        assert_same([*map(np.asarray, kept)], expected)


@pytest.mark.parametrize("emulate", [False, True], ids=["host", "emulator"])
def test_a_context_trains_on_shards_that_never_leave_their_devices(cases, client, monkeypatch, emulate):
    text, (weights, x), _ = cases["donated"]
    with client.context(emulate=emulate, devices=6) as context:
        compiled, expected = context.compile(text), weights
        for _ in range(4):
            expected = compiled(expected, x, emulate=emulate)[0]
        (first, _), x = context.run(compiled, [weights, client.upload(x)], keep=[0]), client.upload(x)
        with monkeypatch.context() as patch:
            patch.delattr(shards, "split")
            last, _ = context.run(compiled, [first, x], keep=[0], steps=3, feed=[(0, 0)])
        assert first.is_deleted() and context.describe().bytes == 2 * weights.nbytes  # two copies, of three shards
        assert_same([np.asarray(last)], [expected])


def test_a_kept_array_can_go_to_a_program_that_shards_it_otherwise_or_not_at_all(cases, client):
    text, (x,), _ = cases["pmap with no name"]
    with client.context() as context:
        by_columns, by_tiles = context.compile(text), context.compile(cases["two maps with work between"][0])
        negate = hlod.jit(lambda x: -x, context, donate_argnums=0)
        (kept,) = context.run(by_columns, [negate(context.run(by_columns, [x])[0])])
        assert_same(context.run(by_tiles, [kept], keep=()), by_tiles(np.sin(-np.sin(x))))
        with pytest.raises(hlod.InvalidInputs, match=r"must be f32\[12,4\], but is f32\[6,12\]"):
            context.run(context.compile(cases["donated"][0]), [kept, kept])
        assert not kept.is_deleted()


def test_the_manuals_example_runs(client, capsys):
    exec((ROOT / "docs/sharding.md").read_text().partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out == "[6. 6. 6. 6.]\n"


def test_the_example_trains_with_jaxs_losses(tmp_path):
    environment = in_process(tmp_path)
    command = [sys.executable, ROOT / "examples/data_parallel.py"]
    printed = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    losses = np.array([line.split()[1:] for line in printed.splitlines() if line.split()[0].isdigit()], float)
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], atol=1e-4)
    assert "4 devices" in printed and losses[-1, 0] < losses[0, 0] / 2
