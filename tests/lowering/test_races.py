"""A hand-written kernel may work in place only where no thread reads what another writes."""

import numpy as np
import pytest

from hlod_ir.diagnostics import InvalidModule
from tests.lowering.test_written_by_hand import function, lists
from tests.support import lower, run

X = np.arange(16, dtype=np.float32).reshape(4, 4)
M, ROWS, INDEX = "memref<4x4xf32>", "memref<2x4xf32>", "memref<i32>"
T, WINDOW, START = "tensor<4x4xf32>", "tensor<2x4xf32>", "tensor<i32>"


def main(*ops):
    views = [f"%c{n} = arith.constant {16 * n} : index" for n in range(3)]
    views += [f"%rows{n} = memref.view %y[%c{n}][] : {M} to {ROWS}" for n in range(3)]
    copy = f'"lmhlo.copy"(%x, %y) : ({M}, {M}) -> ()'
    return function(f"%x: {M}, %i: {INDEX}, %y: {M}", *views, copy, *ops)


def fusion(*ops, store=f"memref.tensor_store %r, %y : {M}"):
    loads = [
        f"%{name}_ = bufferization.to_tensor %{name} : {type}" for name, type in (("x", M), ("y", M), ("i", INDEX))
    ]
    zero = f"%zero = mhlo.constant dense<0> : {START}"
    return "\n".join(
        ['"lmhlo.fusion"() ({', *loads, zero, *ops, store, '"lmhlo.terminator"() : () -> ()', "}) : () -> ()"]
    )


def transpose(name, of):
    return f'%{name} = "mhlo.transpose"(%{of}) {{{lists(permutation=[1, 0])}}} : ({T}) -> {T}'


def window(of, row):
    sizes = lists(slice_sizes=[2, 4])
    return f'%w = "mhlo.dynamic_slice"(%{of}, %{row}, %zero) {{{sizes}}} : ({T}, {START}, {START}) -> {WINDOW}'


def update(of, by):
    return f'%r = "mhlo.dynamic_update_slice"(%{of}, %{by}, %i_, %zero) : ({T}, {WINDOW}, {START}, {START}) -> {T}'


def with_rows(array, rows):
    return np.vstack([array[:1], rows, array[3:]])


DOUBLED = f"%u = mhlo.add %w, %w : {WINDOW}"
REVERSED = f'%u = "mhlo.reverse"(%w) {{{lists(dimensions=[0])}}} : ({WINDOW}) -> {WINDOW}'
NEGATED = f"%n = mhlo.negate %y_ : {T}"
DOT = "dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>"

RACES = {
    "transpose": f'"lmhlo.transpose"(%y, %y) {{{lists(permutation=[1, 0])}}} : ({M}, {M}) -> ()',
    "dot": f'"lmhlo.dot"(%x, %y, %y) {{{DOT}}} : ({M}, {M}, {M}) -> ()',
    "shifted op": f'"lmhlo.negate"(%rows0, %rows1) : ({ROWS}, {ROWS}) -> ()',
    "shifted copy": f'"lmhlo.copy"(%rows0, %rows1) : ({ROWS}, {ROWS}) -> ()',
    "read in both ways": fusion(transpose("t", "y_"), f"%r = mhlo.add %t, %y_ : {T}"),
    "update from another window": fusion(window("y_", "zero"), update("y_", "w")),
    "update from its window reversed": fusion(window("y_", "i_"), REVERSED, update("y_", "u")),
    "update from what the copy overwrites": fusion(window("y_", "i_"), update("x_", "w")),
    "update of a transpose": fusion(transpose("t", "y_"), window("x_", "zero"), update("t", "w")),
    "outputs that overlap": fusion(
        window("x_", "i_"),
        DOUBLED,
        store=f"memref.tensor_store %w, %rows0 : {ROWS}\nmemref.tensor_store %u, %rows1 : {ROWS}",
    ),
}
IN_PLACE = {
    "elementwise": (f'"lmhlo.multiply"(%y, %y, %y) : ({M}, {M}, {M}) -> ()', X * X),
    "another part": (f'"lmhlo.negate"(%rows0, %rows2) : ({ROWS}, {ROWS}) -> ()', np.vstack([X[:2], -X[:2]])),
    "beside a transpose": (fusion(transpose("t", "x_"), f"%r = mhlo.add %t, %y_ : {T}"), X + X.T),
    "loaded and not used": (fusion(transpose("r", "x_")), X.T),
    "update": (fusion(window("x_", "zero"), update("y_", "w")), with_rows(X, X[:2])),
    "update of an elementwise op": (fusion(NEGATED, window("x_", "zero"), update("n", "w")), with_rows(-X, X[:2])),
    "update from its own window": (fusion(window("y_", "i_"), DOUBLED, update("y_", "u")), with_rows(X, 2 * X[1:3])),
}


@pytest.mark.parametrize("op", RACES.values(), ids=RACES)
def test_a_race_is_refused_at_its_line(op):
    text = main(op)
    with pytest.raises(InvalidModule, match=r"is a race|outputs .* overlap") as refused:
        lower(text, "gpu", language="lmhlo")
    assert [each.location.line for each in refused.value.diagnostics] == [text[: text.index(op)].count("\n") + 1]


@pytest.mark.parametrize(("op", "expected"), IN_PLACE.values(), ids=IN_PLACE)
def test_work_in_place_that_has_no_race_stays(device, op, expected):
    np.testing.assert_array_equal(run(main(op), [X, np.int32(1)], device, language="lmhlo")[0], expected)
