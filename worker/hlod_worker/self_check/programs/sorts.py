"""Programs for sorts, top-k and scans. Their sizes leave a partial tile at the end."""

import numpy as np

from hlod_worker.self_check.program import Program, shape

_KEYS = "ROOT less = pred[] compare(a, b), direction=LT"
_DIFFERENCE = """difference = f32[] subtract(a, b)
            zero = f32[] constant(0)
            ROOT less = pred[] compare(difference, zero), direction=LT"""


def _stable_sort(name: str, dtype: str, rows: int, length: int, comparison: str = _KEYS) -> Program:
    keys, places = shape(dtype, rows, length), shape("s32", rows, length)
    return Program(
        f"sort: {name}",
        f"""
        x = {keys} parameter(0)
        places = {places} iota(), iota_dimension=1
        out = ({keys}, {places}) sort(x, places), dimensions={{1}}, is_stable=true, to_apply=less""",
        lambda x: (np.sort(x), np.argsort(x, kind="stable")),
        inputs=lambda run, x: (100 * abs(x)).round() if dtype == "f32" else x,
        tolerance=0,
        computations=f"""less {{
            a = {dtype}[] parameter(0)
            b = {dtype}[] parameter(1)
            i = s32[] parameter(2)
            j = s32[] parameter(3)
            {comparison}
        }}""",
    )


def _sums(name: str, rows: int, columns: int, axis: int) -> Program:
    length = (rows, columns)[axis]
    sizes, padding = ("x".join(pair[:: 1 - 2 * axis]) for pair in ((f"{length}", "1"), (f"{length - 1}_0", "0_0")))
    body = f"""
        x = s32[{rows},{columns}] parameter(0)
        zero = s32[] constant(0)
        out = s32[{rows},{columns}] reduce-window(x, zero), window={{size={sizes} pad={padding}}}, to_apply=add_s32"""
    return Program(f"scan: {name}", body, lambda x: x.cumsum(axis))


PROGRAMS = [
    _stable_sort("a network within a tile", "f32", 7, 200),
    _stable_sort("a network across tiles", "f32", 2, 5001, _DIFFERENCE),
    _stable_sort("merges", "f32", 2, 9001),
    _stable_sort("by digits", "s16", 1, 131101),
    Program(
        "sort: top-k",
        """
        x = s32[3,5001] parameter(0)
        out = (s32[3,9], s32[3,9]) topk(x), k=9, largest=true""",
        lambda x: (-np.sort(-x)[:, :9], np.argsort(-x, kind="stable")[:, :9]),
    ),
    _sums("rows", 5, 4500, axis=1),
    _sums("columns, in pieces", 2101, 12, axis=0),
]
