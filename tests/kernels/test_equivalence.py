"""Work that differs only in its buffers shares its code, and no other work does."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlod_runtime import DeviceFailure, Executable, open_device
from tests.support import agrees_with_jax, assert_same, compile_bundle, hlo_of, lower, normal, run

LARGE = 1 << 20  # elements; such work gets a kernel to itself


def arrays(count, *shape):
    return [normal(*shape, seed=seed) for seed in range(count)]


def kernels_of(text):
    return len(compile_bundle(text, "sm_90").manifest.kernels)


def test_fusions_share_a_kernel_whatever_the_dimensions_of_their_elementwise_ops():
    def both(a, b, c, d):
        return jnp.tanh(a) * 2 - b, jnp.tanh(d) * 2 - c

    assert kernels_of(hlo_of(both, *arrays(2, 512, 2048), *arrays(2, 2048, 512))) == 1
    agrees_with_jax(both, *arrays(2, 512, 2048), *arrays(2, 2048, 512))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1), (0, 2, 1)])
def test_a_shared_kernel_gets_each_fusions_operands_in_its_own_order(device, order):
    def fusion(names, result):
        tensors = "\n".join(f"%{x} = bufferization.to_tensor %{x}_in : memref<8xf32>" for x in sorted(names))
        return f""""lmhlo.fusion"() ({{
          {tensors}
          %less = mhlo.subtract %{names[0]}, %{names[1]} : tensor<8xf32>
          %over = mhlo.divide %less, %{names[2]} : tensor<8xf32>
          memref.tensor_store %over, %{result} : memref<8xf32>
          "lmhlo.terminator"() : () -> ()
        }}) : () -> ()"""

    parameters = [f"%{x}_in: memref<8xf32> {{lmhlo.params = {n} : index}}" for n, x in enumerate("abc")]
    results = [f"%{x}: memref<8xf32> {{lmhlo.output_index = dense<{n}> : tensor<1xi64>}}" for n, x in enumerate("xy")]
    text = f"""func.func @main({", ".join(parameters + results)}) {{
      {fusion("bca", "x")}
      {fusion(["abc"[n] for n in order], "y")}
      "lmhlo.terminator"() : () -> ()
    }}"""
    a, b, c = inputs = arrays(3, 8)
    first, second, third = (inputs[n] for n in order)
    assert len(compile_bundle(text, "sm_90", language="lmhlo").manifest.kernels) == 1
    assert_same(run(text, inputs, device, language="lmhlo"), [(b - c) / a, (first - second) / third])


UNLIKE = {
    "constant": (lambda x: x * 2, lambda x: x * 3),
    "sign of zero": (lambda x: 1 / jnp.where(x > 0, x, 0.0), lambda x: 1 / jnp.where(x > 0, x, -0.0)),
    "direction": (lambda x: x < 0, lambda x: x > 0),
    "combiner": (lambda x: x.max(1), lambda x: x.min(1)),
    "rows": (lambda x: x.reshape(2, -1, 4).max(1), lambda x: x.reshape(4, -1, 2).max(1)),
    "broadcast": (lambda x: x.reshape(-1, 8, 8) + x[0], lambda x: x.reshape(-1, 8, 8) + x[0][:, None]),
    "slice": (lambda x: x.reshape(-1, 8)[:4, :2], lambda x: x.reshape(-1, 16)[:4, :2]),
    "transpose": (lambda x: x.reshape(4, -1).T, lambda x: x.reshape(-1, 4).T),
    "result of an update": (
        lambda x: lax.dynamic_update_slice(x, -x[:1], (1, 0)),
        lambda x: lax.dynamic_update_slice(x, -x[:1], (1, 0)).reshape(-1),
    ),
}


@pytest.mark.parametrize("rows", [8, LARGE // 8], ids=["parts", "kernels"])
@pytest.mark.parametrize("difference", UNLIKE)
def test_work_that_differs_keeps_its_own_code(difference, rows):
    first, second = UNLIKE[difference]
    agrees_with_jax(lambda a, b: (first(a), second(b)), *arrays(2, rows, 8), device="emulator")


PARTS = {
    "loop": lambda x, s: x / s + 1,
    "rows": lambda x, s: x / jnp.exp(x).sum(1, keepdims=True) * s,
    "columns": lambda x, s: x.sum(0) / s,
    "scan": lambda x, s: jnp.cumsum(x, 1) / s,
    "transpose": lambda x, s: x.T / s,
    "update": lambda x, s: lax.dynamic_update_slice(x, jnp.full((2, 50), 1.0) / s, (3, 0)),
}


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("part", PARTS)
def test_equal_parts_of_a_kernel_are_written_once(device, part, count):
    def several(xs, scale):
        return [PARTS[part](x, scale) for x in xs]

    def divisions(count):
        return lower(hlo_of(several, arrays(count, 70, 50), np.float32(3)), "gpu").count("arith.divf")

    agrees_with_jax(several, arrays(count, 70, 50), np.float32(3), device=device, atol=1e-4)
    assert divisions(count) == divisions(1) > 0


def three_parts():
    return compile_bundle(hlo_of(lambda xs: [-x for x in xs], arrays(3, 64)), "sm_90")


def test_parts_that_share_code_still_read_through_the_constant_cache():
    (ptx,) = (data.decode() for path, data in three_parts().files.items() if path.endswith(".ptx"))
    assert re.findall(r"ld\.global(\.nc)?", ptx) == [".nc"]


def test_the_emulator_counts_each_parts_reads_against_its_own_argument():
    device = open_device("emulator")
    with device.counting_traffic() as launches:
        Executable(three_parts(), device).run(arrays(3, 64))
    assert [launch.read for launch in launches] == [[256, 256, 256, 0, 0, 0]]


def test_the_emulator_names_the_argument_that_a_shared_part_overruns():
    bundle = three_parts()
    ((path, text),) = ((path, data.decode()) for path, data in bundle.files.items() if path.endswith(".ll"))
    wrong, count = re.subn(r"(%\w+) = getelementptr inbounds float", r"\1 = getelementptr double", text, count=1)
    assert count
    with pytest.raises(DeviceFailure, match=r"out of bounds: .* of block (\d) reads .* of argument \1, which has 256"):
        Executable(replace(bundle, files=bundle.files | {path: wrong.encode()}), open_device("emulator")).run(
            arrays(3, 64)
        )
