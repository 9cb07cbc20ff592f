"""Programs for the kernel schedules. Their sizes leave a partial block, warp or tile at the end."""

from typing import Any

import ml_dtypes
import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program


def _sum(name: str, dtype: str, rows: int, columns: int, axis: int) -> Program:
    body = f"""
        x = {dtype}[{rows},{columns}] parameter(0)
        zero = {dtype}[] constant(0)
        out = {dtype}[{(columns, rows)[axis]}] reduce(x, zero), dimensions={{{axis}}}, to_apply=add_{dtype}"""
    return Program(f"reduction: {name}", body, lambda x: x.sum(axis))


def _transpose(dtype: str, rows: int, columns: int, name: str = "tiles") -> Program:
    body = f"""
        x = {dtype}[3,{rows},{columns}] parameter(0)
        out = {dtype}[3,{columns},{rows}] transpose(x), dimensions={{0,2,1}}"""
    return Program(f"transpose: {name} of {dtype}", body, lambda x: x.transpose(0, 2, 1), tolerance=0)


def _scatter(name: str, dtype: str, combiner: str, ufunc: np.ufunc, count: int = 500, unique: bool = False) -> Program:
    """The numbers are small and whole, so that the order of colliding updates does not matter."""
    body = f"""
        x = {dtype}[37,3] parameter(0)
        at = s32[{count},1] parameter(1)
        updates = {dtype}[{count},3] parameter(2)
        out = {dtype}[37,3] scatter(x, at, updates), update_window_dims={{1}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, unique_indices={str(unique).lower()},
            to_apply={combiner}_{dtype}"""

    def inputs(run: int, x: Array, at: Array, updates: Array) -> Any:
        signs = np.where(updates.real < 0, -1, 1)
        rows = at.argsort(0) if unique else at % 40  # the rows from 37 on are out of range, and so dropped
        return (
            (2 * x).round(),
            rows,
            signs * 1j if dtype[0] == "c" else signs if combiner == "multiply" else updates.round(),
        )

    def expected(x: Array, at: Array, updates: Array) -> Array:
        fits = at[:, 0] < len(x)
        ufunc.at(x, at[fits, 0], updates[fits])
        return x

    return Program(f"scatter: {name}", body, expected, inputs=inputs, tolerance=0)


def _softmax(x: Array) -> Any:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1)[:, None]


def _updated(x: Array, update: Array, row: Array) -> Array:
    start = min(int(row), len(x) - len(update))
    x[start : start + len(update)] = 2 * update
    return x


_NARROW_FLOATS = (ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)

PROGRAMS = [
    Program(
        "loop: vectors and a broadcast",
        """
        x = f32[257,516] parameter(0)
        bias = f32[516] parameter(1)
        biases = f32[257,516] broadcast(bias), dimensions={1}
        sum = f32[257,516] add(x, biases)
        out = f32[257,516] tanh(sum)""",
        lambda x, bias: np.tanh(x + bias),
    ),
    *(
        Program(
            f"loop: math functions of {dtype}",
            f"""
            x = {dtype}[1001] parameter(0)
            y = {dtype}[1001] parameter(1)
            out_exp = {dtype}[1001] exponential(x)
            out_log = {dtype}[1001] log(y)
            out_sin = {dtype}[1001] sine(x)
            out_root = {dtype}[1001] sqrt(y)
            out_ratio = {dtype}[1001] divide(x, y)""",
            lambda x, y: (np.exp(x), np.log(y), np.sin(x), np.sqrt(y), x / y),
            inputs=lambda run, x, y: (x, y * y + 0.5),
        )
        for dtype in ("f32", "f64", "c64")
    ),
    Program(
        "loop: sines of usual and of huge angles",
        """
        x = f32[1000] parameter(0)
        out_sin = f32[1000] sine(x)
        out_cos = f32[1000] cosine(x)""",
        lambda x: (np.sin(x), np.cos(x)),
        inputs=lambda run, x: (np.ldexp(x, np.arange(1000) % 40),),
    ),
    Program(
        "loop: integers that wrap",
        """
        x = s8[1003] parameter(0)
        y = s64[1003] parameter(1)
        z = s64[1003] parameter(2)
        out_square = s8[1003] multiply(x, x)
        out_quotient = s64[1003] divide(y, z)
        out_less = pred[1003] compare(y, z), direction=LT""",
        lambda x, y, z: (x * x, np.sign(y) * (abs(y) // z), y < z),
        inputs=lambda run, x, y, z: (x, y << 40, abs(z) + 1),
    ),
    Program(
        "loop: rounding to narrow types",
        """
        x = f32[1024] parameter(0)
        out_bf16 = bf16[1024] convert(x)
        out_f16 = f16[1024] convert(x)
        out_e4m3 = f8e4m3fn[1024] convert(x)
        out_e5m2 = f8e5m2[1024] convert(x)
        out_s4 = s4[1024] convert(x)""",
        lambda x: (*(x.astype(np.float32).astype(each) for each in _NARROW_FLOATS), x.astype(np.int64)),
        tolerance=0,
    ),
    Program(
        "loop: small floats that a GPU has no instructions for",
        """
        x = f32[1024] parameter(0)
        out_f4 = f32[1024] convert(f4e2m1fn[1024] convert(x))
        out_fnuz = f32[1024] convert(f8e4m3fnuz[1024] convert(x))
        out_e8m0 = f32[1024] convert(f8e8m0fnu[1024] convert(abs(x)))""",
        lambda x: (
            x.astype(ml_dtypes.float4_e2m1fn),
            x.astype(ml_dtypes.float8_e4m3fnuz),
            abs(x).astype(ml_dtypes.float8_e8m0fnu),
        ),
        tolerance=0,
    ),
    Program(
        "loop: arithmetic in narrow types",
        """
        a = bf16[1024] parameter(0)
        b = f16[1024] parameter(1)
        c = f8e4m3fn[1024] parameter(2)
        d = s4[1024] parameter(3)
        out_bf16 = bf16[1024] multiply(a, a)
        out_f16 = f16[1024] multiply(b, b)
        out_e4m3 = f32[1024] convert(c)
        out_s4 = s32[1024] convert(d)""",
        lambda a, b, c, d: (a * a, b * b, c, d),
        inputs=lambda run, a, b, c, d: (a, b, c, d % 16 - 8),
        tolerance=0,
    ),
    Program(
        "loop: gather, reverse and pad",
        """
        table = f32[50,12] parameter(0)
        at = s32[70,1] parameter(1)
        rows = f32[70,12] gather(table, at), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={1,12}
        reversed = f32[70,12] reverse(rows), dimensions={1}
        zero = f32[] constant(0)
        out = f32[71,15] pad(reversed, zero), padding=1_0x2_1""",
        lambda table, at: np.pad(table[at[:, 0].clip(0, 49), ::-1], ((1, 0), (2, 1))),
        inputs=lambda run, table, at: (table, at % 60 - 5),
        tolerance=0,
    ),
    Program(
        "loop: a window",
        """
        x = f32[4,30,34] parameter(0)
        lowest = f32[] constant(-inf)
        out = f32[4,15,17] reduce-window(x, lowest), window={size=1x2x2 stride=1x2x2}, to_apply=maximum_f32""",
        lambda x: x.reshape(4, 15, 2, 17, 2).max((2, 4)),
        tolerance=0,
    ),
    Program(
        "loop: a product of integers",
        """
        a = s8[33,70] parameter(0)
        b = s8[70,29] parameter(1)
        out = s32[33,29] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        np.matmul,
    ),
    _sum("short rows, several to a warp", "f32", 70, 13, axis=1),
    _sum("long rows, several warps each", "f32", 33, 4100, axis=1),
    _sum("rows of f64", "f64", 33, 700, axis=1),
    _sum("rows of bf16, summed in f32", "bf16", 9, 4096, axis=1),
    _sum("columns", "f32", 300, 70, axis=0),
    _sum("columns, in two kernels", "s32", 40003, 4, axis=0),
    Program(
        "reduction: softmax, in three passes",
        """
        x = f32[37,1000] parameter(0)
        lowest = f32[] constant(-inf)
        zero = f32[] constant(0)
        top = f32[37] reduce(x, lowest), dimensions={1}, to_apply=maximum_f32
        tops = f32[37,1000] broadcast(top), dimensions={0}
        shifted = f32[37,1000] subtract(x, tops)
        powers = f32[37,1000] exponential(shifted)
        total = f32[37] reduce(powers, zero), dimensions={1}, to_apply=add_f32
        totals = f32[37,1000] broadcast(total), dimensions={0}
        out = f32[37,1000] divide(powers, totals)""",
        _softmax,
    ),
    Program(
        "reduction: argmax",
        """
        x = f32[11,3000] parameter(0)
        places = s32[11,3000] iota(), iota_dimension=1
        lowest = f32[] constant(-inf)
        zero = s32[] constant(0)
        out = (f32[11], s32[11]) reduce(x, places, lowest, zero), dimensions={1}, to_apply=greater""",
        lambda x: (x.max(1), x.argmax(1)),
        tolerance=0,
        computations="""greater {
            a = f32[] parameter(0)
            i = s32[] parameter(1)
            b = f32[] parameter(2)
            j = s32[] parameter(3)
            first = pred[] compare(a, b), direction=GE
            value = f32[] select(first, a, b)
            place = s32[] select(first, i, j)
            ROOT both = (f32[], s32[]) tuple(value, place)
        }""",
    ),
    _transpose("f32", 37, 150),
    _transpose("bf16", 128, 192),
    _transpose("bf16", 257, 261, "unaligned rows"),
    _transpose("f32", 3, 7300, "from a few planes"),
    _transpose("s8", 7304, 3, "to a few planes"),
    Program(
        "update: a window, in place",
        """
        x = f32[40,68] parameter(0)
        update = f32[5,68] parameter(1)
        row = s32[] parameter(2)
        zero = s32[] constant(0)
        doubled = f32[5,68] add(update, update)
        out = f32[40,68] dynamic-update-slice(x, doubled, row, zero)""",
        _updated,
        inputs=lambda run, x, update, row: (x, update, (7, 99)[run]),
        tolerance=0,
    ),
    _scatter("unique indices", "f32", "add", np.add, count=40, unique=True),
    *(_scatter(f"atomic add of {dtype}", dtype, "add", np.add) for dtype in ("f32", "f64", "f16", "bf16")),
    _scatter("atomic maximum of s32", "s32", "maximum", np.maximum),
    _scatter("compare-and-swap of f32", "f32", "multiply", np.multiply),
    _scatter("compare-and-swap of s8", "s8", "add", np.add),
    _scatter("c128, on one thread", "c128", "multiply", np.multiply),
    _scatter("a histogram of s32", "s32", "add", np.add, count=10001),
    _scatter("a histogram of f32", "f32", "add", np.add, count=10001),
    _scatter("a histogram of maxima", "f32", "maximum", np.maximum, count=10001),
    Program(
        "several parts in one kernel",
        """
        x = f32[1000] parameter(0)
        y = f32[30,100] parameter(1)
        z = f32[40,50] parameter(2)
        zero = f32[] constant(0)
        out_x = f32[1000] negate(x)
        out_y = f32[30] reduce(y, zero), dimensions={1}, to_apply=add_f32
        out_z = f32[50,40] transpose(z), dimensions={1,0}""",
        lambda x, y, z: (-x, y.sum(1), z.T),
    ),
    Program(
        "equal parts in one kernel",
        "".join(f"\nx{n} = f32[700] parameter({n})\nout_{n} = f32[700] negate(x{n})" for n in range(5)),
        lambda *arrays: tuple(-x for x in arrays),
    ),
    Program(
        "memory: fills and a constant",
        f"""
        x = s32[600] parameter(0)
        table = s32[600] constant({{{", ".join(str(n * n) for n in range(600))}}})
        seven = s32[] constant(7)
        zero = s32[] constant(0)
        out_sum = s32[600] add(x, table)
        out_sevens = s32[2000000] broadcast(seven), dimensions={{}}
        out_zeros = s32[2000000] broadcast(zero), dimensions={{}}""",
        lambda x: (x + np.arange(600) ** 2, np.full(2_000_000, 7), np.full(2_000_000, 0)),
    ),
]
