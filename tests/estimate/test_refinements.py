"""Each refinement of the rule changes the time of the steps that it is for, and of no others."""

import pytest

from hlod_compiler.estimate import libraries, sorts
from hlod_compiler.estimate.kernels import kernel_cost
from hlod_compiler.hlo.attributes import DimLabels, DotDimensions
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.options import Limits
from hlod_targets import TARGETS

H100 = TARGETS["sm_90"]
ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"


def kernel(body, **how):
    return kernel_cost(parse(f"HloModule m\n{ADD}\nENTRY main {{ {body} }}", Limits()).entry, H100, **how)


def bandwidth_share(cost):
    return cost.bytes_moved / (cost.seconds - H100.launch_seconds) / H100.bandwidth


def gemm(m, n, k, target=H100):
    arrays = [Shape("bf16", dims) for dims in ((m, k), (k, n), (m, n))]
    return libraries.gemm_cost(target, arrays, DotDimensions((), (), (1,), (0,)), tf32=True)


def test_a_long_chain_is_bound_by_its_instructions():
    chain = "  ".join(f"x{n + 1} = tanh(x{n})" for n in range(100))
    cost = kernel(f"x0 = f32[1000000] parameter(0)  {chain}")
    assert cost.flops == 1e8
    assert cost.seconds - H100.launch_seconds == pytest.approx(1e8 / 27e12)


@pytest.mark.parametrize(
    "op", ["f32[N,65536] transpose(x), dimensions={1,0}", "reduce(x, z), dimensions={1}, to_apply=add"]
)
def test_rows_of_an_odd_length_are_slower(op):
    body = f"x = f32[65536,N] parameter(0)  z = f32[] constant(0)  ROOT y = {op}"
    even, odd = (bandwidth_share(kernel(body.replace("N", length))) for length in ("4096", "4097"))
    assert (even, odd) == pytest.approx((1, 0.6))


def test_many_sums_of_columns_are_slower_than_of_rows():
    def sums(dimension):
        each = "  ".join(f"s{n} = reduce(x, z), dimensions={{{dimension}}}, to_apply=add" for n in range(3))
        return kernel(f"x = f32[16384,16384] parameter(0)  z = f32[] constant(0)  {each}  ROOT t = tuple(s0, s1, s2)")

    assert (bandwidth_share(sums(1)), bandwidth_share(sums(0))) == pytest.approx((1, 0.6))


def test_atomics_wait_for_each_other_only_in_a_small_array():
    def scatter(bins):
        return kernel(
            f"""x = f32[{bins}] parameter(0)  i = s32[16777216,1] parameter(1)  u = f32[16777216] parameter(2)
            ROOT y = f32[{bins}] scatter(x, i, u), update_window_dims={{}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=add""",
            in_place=True,
        )

    assert scatter(256).bytes_moved == 8 * 16777216 + 2 * 1024
    assert bandwidth_share(scatter(256)) < 0.02
    assert bandwidth_share(scatter(1 << 26)) == pytest.approx(1)


def test_an_unaligned_product_is_slow_on_a_gpu_alone():
    assert gemm(8192, 8191, 8192).seconds / gemm(8192, 8192, 8192).seconds == pytest.approx(8, rel=0.01)
    assert gemm(8191, 8192, 8192).seconds < gemm(8192, 8192, 8192).seconds  # the rows still start aligned
    assert gemm(8192, 8191, 8192, TARGETS["host"]).seconds < gemm(8192, 8192, 8192, TARGETS["host"]).seconds


def test_a_convolution_of_few_channels_misses_the_tensor_cores():
    def rate(channels):
        arrays = [
            Shape("bf16", dims) for dims in ((256, 224, 224, channels), (7, 7, channels, 64), (256, 224, 224, 64))
        ]
        cost = libraries.convolution_cost(H100, arrays, DimLabels("b01f", "01io", "b01f"), tf32=True)
        return cost.flops / cost.seconds

    assert (rate(64), rate(3)) == pytest.approx((0.65 * 800e12, 0.65 * 54e12), rel=0.01)


def test_a_sorts_launches_share_all_the_steps_of_its_network():
    assert sorts.steps_by_launch(stages=4, tile=4) == [3, 1, 2, 1, 1, 2]
    assert sorts.steps_by_launch(stages=4, tile=2048) == [10]
