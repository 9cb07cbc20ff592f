"""What the tile layer computes, and the machine code that it becomes.

A layout that both a kernel and the emulator misread would still give right products. So the layouts are held to two
outside sources: what an H100 gave, and CuTe's traits.
"""

import json
import re

import numpy as np
import pytest

from benchmarks import corpus
from hlod_compiler import backends
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import shared_arrays, shared_bytes_of
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.indices import ZERO, lane
from hlod_compiler.kernels.numbers import Number, branch, loop, when, where
from hlod_compiler.kernels.positions import lies_in
from hlod_ir import core
from hlod_ir.diagnostics import InvalidModule
from hlod_ir.printer import print_module
from hlod_ir.verifier import verify_forms
from hlod_runtime.dtypes import DTYPES
from hlod_targets import TARGETS, gpu_targets
from tests.backends.kernels import device_named
from tests.backends.tiled import Product, kernel_of, run


def pairs_of(buffer, thread, count):
    return [buffer.load((thread.number * count + number) * 2 + lane(2)) for number in range(count)]


def store_pairs(buffer, thread, pairs):
    for number, pair in enumerate(pairs):
        buffer.store((thread.number * len(pairs) + number) * 2 + lane(2), pair)


def mma_of(dtype, device, *fragments):
    """The fragments of A, B and C, and the result, have a row for each thread, in the order of its registers."""

    def body(thread, a, b, c, d):
        store_pairs(d, thread, tiles.mma(pairs_of(a, thread, 4), pairs_of(b, thread, 2), pairs_of(c, thread, 2)))

    threads = len(fragments[0])
    arguments = [(dtype, threads * 8), (dtype, threads * 4), ("f32", threads * 4), ("f32", threads * 4)]
    return run(kernel_of(body, arguments, threads=threads), device, *fragments)[3].reshape(threads, 4)


def matrices_of(device, transposed, rows=lambda thread: thread):
    """Shared memory holds the 16-bit numbers from 0 to 255, and each thread points at one row of eight of them."""

    def body(thread, source, result, tile):
        tile.store(thread.number * 8 + lane(8), source.load(thread.number * 8 + lane(8)))
        thread.barrier()
        store_pairs(result, thread, tiles.load_matrices(tile, rows(thread.number) * 8, transposed=transposed))

    kernel = kernel_of(body, [("bf16", 256)] * 2, [("bf16", 256)])
    return run(kernel, device, np.arange(256, dtype=np.uint16).view(DTYPES["bf16"]))[1].view(np.uint16).reshape(32, 8)


@pytest.fixture
def h100():
    try:
        return json.loads(corpus.shared("reference/h100/fragments.json").read_text())
    except corpus.Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("dtype", tiles.HALVES)
def test_mma_gives_what_an_h100_gave(gpu, h100, dtype):
    assert mma_of(dtype, gpu, h100["a"], h100["b"], h100["c"]).tolist() == h100["d"]


@pytest.mark.parametrize(("transposed", "name"), [(False, "ldmatrix_x4"), (True, "ldmatrix_x4_trans")])
def test_ldmatrix_gives_what_an_h100_gave(gpu, h100, transposed, name):
    assert matrices_of(gpu, transposed).tolist() == h100[name]


def cute_layout(threads, values):
    """Gives the offset of each value of each thread. A mode is a list of (size, stride), with the fastest first."""

    def offsets(mode):
        return sum(np.ix_(*[np.arange(size) * stride for size, stride in reversed(mode)])).ravel()

    return offsets(threads)[:, None] + offsets(values)


@pytest.mark.parametrize("dtype", tiles.HALVES)
def test_mma_has_cutes_layouts_in_every_warp(gpu, dtype):
    """MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN> gives column-major offsets in A (M, K), B (N, K) and C (M, N)."""
    in_a = cute_layout([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)])
    in_b = cute_layout([(4, 16), (8, 1)], [(2, 8), (2, 64)])
    in_c = cute_layout([(4, 32), (8, 1)], [(2, 16), (2, 8)])
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 100, (3, *dims)) for dims in ((16, 16), (8, 16), (16, 8)))

    def fragments(matrices, layout):
        return np.concatenate([matrix.ravel("F")[layout] for matrix in matrices])

    found = mma_of(dtype, gpu, fragments(a, in_a), fragments(b, in_b), fragments(c, in_c))
    np.testing.assert_array_equal(found, fragments(a @ b.mT + c, in_c))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_has_cutes_layouts(gpu, transposed):
    """Copy_Traits<SM75_U32x4_LDSM_N> and <SM75_U16x8_LDSM_T> give offsets in bits, where thread n points at 128 n."""
    plain = cute_layout([(32, 32)], [(32, 1), (4, 1024)])
    across = cute_layout([(4, 256), (8, 16)], [(16, 1), (2, 128), (4, 1024)])
    pointer, column = np.divmod((across if transposed else plain)[:, ::16] // 16, 8)
    found = matrices_of(gpu, transposed, lambda thread: thread * 5 % 32)
    np.testing.assert_array_equal(found, pointer * 5 % 32 * 8 + column)


def test_a_scalar_stands_for_both_lanes_of_a_fragment(gpu):
    def body(thread, d):
        a, b, c = (Number.of(thread.builder, *each) for each in ((2, "f16"), (3, "f16"), (0.5, "f32")))
        store_pairs(d, thread, tiles.mma([a] * 4, [b] * 2, [c, -c]))

    assert run(kernel_of(body, [("f32", 128)]), gpu)[0].tolist() == [96.5, 96.5, 95.5, 95.5] * 32


@pytest.mark.parametrize(
    "product",
    [Product("bf16", 100, 136, 64), Product("f16", 64, 520, 32, depth=128, stages=3)],
    ids=["static", "dynamic"],
)
def test_a_tiled_product(gpu, product):
    """Every sum is an integer that f32 holds, so the result is rounded just once."""
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 9, (product.m, product.k)), random.integers(-8, 9, (product.k, product.n))
    found = run(product.kernel(), gpu, a, b)[2]
    np.testing.assert_array_equal(found, (a @ b).ravel().astype(np.float32).astype(DTYPES[product.dtype]))


def test_a_copy_that_does_not_exist_writes_zeros_and_reads_nothing(gpu):
    def body(thread, source, result, tile):
        at = thread.number * 4
        tile.store(at + lane(4), Number.of(thread.builder, 7, "s32"))
        tiles.copy_async(tile, at, source, at, lies_in(thread.builder, at, 8))
        tiles.commit_copies(thread.builder)
        tiles.wait_for_copies(thread.builder, 0)
        result.store(at + lane(4), tile.load(at + lane(4)))

    kernel = kernel_of(body, [("s32", 8), ("s32", 128)], [("s32", 128)])
    assert run(kernel, gpu, range(1, 9))[1].tolist() == [*range(1, 9), *[0] * 120]


def test_any_in_block_hears_every_lane_and_forgets_the_last_vote(device):
    threads, rounds = (1 if device == "host" else 96), 4

    def body(thread, votes, verdicts):
        for turn in range(rounds):
            at = (thread.block * rounds + turn) * threads + thread.number
            verdicts.store(at, tiles.any_in_block(votes.load(at * 2 + lane(2))))

    votes = np.zeros((2, rounds, threads * 2), bool)
    votes[0, 0, 0] = votes[0, 2, -1] = votes[0, 3, threads] = votes[1, 1, :] = True
    arguments, target = [("pred", votes.size), ("pred", votes.size // 2)], device_named(device).target
    found = run(kernel_of(body, arguments, blocks=2, threads=threads, target=target), device, votes)[1]
    np.testing.assert_array_equal(found, votes.any(axis=2).repeat(threads))


def exp2_kernel(lanes, size, target):
    def body(thread, x):
        at = thread.block * lanes + lane(lanes)
        x.store(at, tiles.fast_exp2(x.load(at)))

    return kernel_of(body, [("f32", size)], blocks=size // lanes, threads=1, target=target)


@pytest.mark.parametrize("lanes", [1, 8])
def test_fast_exp2(device, lanes):
    edges = [-np.inf, -1e30, -149, -126.5, 0, 128, np.inf, np.nan]
    x = np.float32([*edges, *np.linspace(-125.9, 127.9, 56)])
    (found,) = run(exp2_kernel(lanes, x.size, device_named(device).target), device, x)
    np.testing.assert_array_equal(found[:8], [0, 0, 0, 0, 1, np.inf, np.inf, np.nan])
    np.testing.assert_array_max_ulp(found[8:], np.exp2(x[8:].astype(np.float64)).astype(np.float32), 4)  # libmvec's


def test_the_host_keeps_lanes_that_underflow_from_the_slow_path_of_exp2():
    text = backends.llvm_ir(exp2_kernel(4, 4, "host").function(), TARGETS["host"])
    assert re.search(r"fcmp olt .*\n.* = select .*\n(?s:.*)call .*exp2f", text)


def test_pairs_of_floats_pass_through_loops_and_branches(device):
    def body(thread, x):
        def step(counter, carried):
            first, second = carried
            return [second, branch((counter % 2).eq(0), lambda: first + second, lambda: first * 2, lanes=2)]

        store_pairs(x, thread, loop(Number.of(thread.builder, 3, "index"), pairs_of(x, thread, 2), step, lanes=2))

    kernel = kernel_of(body, [("f32", 4)], threads=1, target=device_named(device).target)
    assert run(kernel, device, [1, 2, 10, 20])[0].tolist() == [20, 40, 31, 62]
    assert "phi <2 x float>" not in backends.llvm_ir(kernel.function(), TARGETS["sm_100"])


def test_shared_arrays_of_any_types_are_aligned_and_apart():
    shapes = [Shape("pred", (3,)), Shape("c64", (3,)), Shape("bf16", (2, 8)), Shape("f64", (1,))]
    builder = Builder([])
    starts = [each.start * each.memref.type.element.nbytes for each in shared_arrays(builder, shapes)]
    assert (starts, builder.shared_bytes, shared_bytes_of(shapes)) == ([0, 16, 48, 80], 88, 96)


def using_shared(size, target="sm_90", **attributes):
    def body(thread, x, tile):
        tile.store(ZERO + (size - 1), x.load(ZERO))
        x.store(ZERO + 1, tile.load(ZERO + (size - 1)))

    return kernel_of(body, [("u8", 2)], [("u8", size)], threads=1, target=target, **attributes)


@pytest.mark.parametrize(("size", "dynamic"), [(48 << 10, False), ((48 << 10) + 16, True), (99 << 10, True)])
def test_shared_memory_beyond_48_kib_is_dynamic(gpu, size, dynamic):
    kernel = using_shared(size, "sm_86")
    assert kernel.shared_bytes == size * dynamic
    assert backends.compile_kernel(kernel.function(), TARGETS["sm_86"]).info.shared_bytes == size
    assert run(kernel, gpu, [5, 0])[0].tolist() == [5, 5]


def test_the_host_has_no_dynamic_shared_memory():
    kernel = using_shared(64 << 10, "host")
    assert (kernel.shared_bytes, run(kernel, "host", [5, 0])[0].tolist()) == (0, [5, 5])


@pytest.mark.parametrize(
    ("declared", "message"),
    [(0, "its launch provides 49152"), (65536, "its launch provides 65536"), (102400, "sm_86 has 101376")],
)
def test_shared_memory_that_a_launch_would_lack_is_refused(declared, message):
    with pytest.raises(InvalidModule, match=f"needs 102400 bytes of shared memory, and {message}"):
        using_shared(102400, "sm_86", shared_bytes=declared).function()


def every_primitive(target="sm_90"):
    def body(thread, source, result, tile):
        builder, at = thread.builder, thread.number * 8
        tiles.copy_async(tile, at, source, at)
        tiles.copy_async(tile, at + 256, source, at, lies_in(builder, at, 64))
        tiles.commit_copies(builder)
        tiles.wait_for_copies(builder, 0)
        sums = [where(tiles.any_in_block(pair > 0), pair, 0) for pair in pairs_of(result, thread, 2)]
        a, b = tiles.load_matrices(tile, at), tiles.load_matrices(tile, at + 256, transposed=True)
        sums = tiles.mma(a, b[:2], sums)
        a, b = ([x.reinterpreted("f16") for x in each] for each in (a, b))
        store_pairs(result, thread, [tiles.fast_exp2(x) for x in tiles.mma(a, b[2:], sums)])

    return kernel_of(body, [("bf16", 256), ("f32", 128)], [("bf16", 32 << 10)], target=target).function()


@pytest.mark.parametrize("target", [target.name for target in gpu_targets()])
def test_every_primitive_assembles_for_every_target(target):
    compiled = backends.compile_kernel(every_primitive(target), TARGETS[target])
    ptx = compiled.files["kernels/tiled_0.ptx"].decode()
    assert set(re.findall(r"^\s+([a-z][\w.]+)", ptx, re.MULTILINE)) >= {
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16",
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16",
        "cp.async.cg.shared.global",
        "cp.async.commit_group",
        "cp.async.wait_group",
        "bar.red.or.pred",
        "ex2.approx.ftz.f32",
    }
    assert ".extern .shared" in ptx
    assert (compiled.info.shared_bytes, compiled.info.spill_bytes) == (64 << 10, 0)


def test_the_ops_have_forms():
    module = core.module()
    module.body.ops.append(every_primitive())
    verify_forms(module)
    text = re.sub(r"%[\w#]+", "%", print_module(module))
    assert "nvvm.mma.sync A[%, %, %, %] B[%, %] C[%, %] : (vector<2xbf16>," in text
    assert "nvgpu.ldmatrix %[%] {transpose = true} : (memref<32768xbf16>, index)" in text
    assert "gpu.dynamic_shared_memory : memref<65536xi8>" in text


@pytest.mark.parametrize("dtype", tiles.HALVES)
def test_fragments_are_never_unpacked_and_two_floats_round_in_one_instruction(dtype):
    target = TARGETS["sm_90"]
    ptx = backends.ptx(backends.llvm_ir(Product(dtype, 64, 256, 32).kernel().function(), target), target)
    assert re.findall(r"cvt\.rn\S+", ptx) == [f"cvt.rn.{dtype}x2.f32"] * 8
    assert not re.search(r"prmt|%rs\d|mov\S+\s[^;]*\{", ptx)


def test_an_mma_is_not_moved_into_the_branch_that_uses_it():
    def body(thread, a, c):
        sums = tiles.mma(pairs_of(a, thread, 4), pairs_of(a, thread, 2), pairs_of(c, thread, 2))
        with when(lies_in(thread.builder, thread.number, 7)):
            store_pairs(c, thread, sums)

    text = backends.llvm_ir(kernel_of(body, [("bf16", 256), ("f32", 128)]).function(), TARGETS["sm_90"])
    ptx = backends.ptx(text, TARGETS["sm_90"])
    assert ptx.index("mma.sync") < ptx.index(" bra")
