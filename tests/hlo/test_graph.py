"""What the graph and the shapes remember never shows: neither after an edit, nor in the next module."""

import gc
import pickle
import weakref

import numpy as np
import pytest

from hlod_compiler import Options, lower
from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.shapes import TOKEN, Shape, tuple_of
from hlod_compiler.options import Limits
from hlod_compiler.passes.rewrite import rewrite

CHAIN = """ENTRY main {
  x = f32[] parameter(0)
  y = f32[] parameter(1)
  a = f32[] negate(x)
  b = f32[] add(a, y)
  ROOT c = f32[] multiply(b, b)
}
"""


def chain():
    entry = parse(CHAIN, Limits()).entry
    return entry, {op.name: op for op in entry.instructions()}


def views(computation):
    users = {op: found for op, found in computation.users().items() if found}
    return computation.instructions(), users, computation.find("negate", "sine")


EDITS = {
    "operands": lambda entry, ops: setattr(ops["a"], "operands", (ops["y"],)),
    "order of operands": lambda entry, ops: setattr(ops["c"], "operands", (ops["y"], ops["b"])),
    "opcode": lambda entry, ops: setattr(ops["a"], "opcode", "cosine"),
    "become": lambda entry, ops: ops["b"].become(build.op("sine", build.op("negate", ops["y"]))),
    "become a leaf": lambda entry, ops: ops["b"].become(build.constant("f32", 1)),
    "root": lambda entry, ops: setattr(entry, "root", ops["a"]),
    "effects": lambda entry, ops: entry.effects.append(Instruction("outfeed", TOKEN, (ops["a"],), {})),
    "parameters": lambda entry, ops: entry.parameters.reverse(),
    "rewrite": lambda entry, ops: rewrite(entry, lambda op: op.operands[0], ["negate"]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_walk_is_renewed_after_an_edit(edit):
    entry, ops = chain()
    before = views(entry)
    EDITS[edit](entry, ops)
    assert views(entry) == views(Computation("fresh", entry.parameters, entry.root, entry.effects)) != before


def test_a_walk_is_kept_while_no_edge_changes():
    entry, _ = chain()
    walk = entry.walk()
    entry.instructions().clear()
    rewrite(entry, lambda _: None)
    assert entry.walk() is walk
    assert len(walk.order) == 5


def test_an_edit_that_was_undone_leaves_no_trace():
    entry, ops = chain()
    walk = entry.walk()
    ops["a"].operands = (ops["y"],)
    walk.users()
    ops["a"].operands = (ops["x"],)
    assert entry.users()[ops["x"]] == [ops["a"]]


def test_a_shape_prints_alike_whoever_made_it_first():
    first = Shape("f32", tuple(np.array([7919, 3])), tuple(np.array([0, 1])), tuple(np.array([1])))
    assert first is Shape("f32", (7919, 3), (0, 1), (1,))
    assert {type(number) for number in (*first.dims, *first.layout, *first.dynamic)} == {int}


def test_a_shape_that_is_pickled_stays_the_same_object():
    shape = tuple_of([Shape("f32", (2, 3), (0, 1)), TOKEN])
    assert pickle.loads(pickle.dumps(shape)) is shape


def test_a_modules_shapes_are_freed_once_the_next_is_parsed():
    lower(CHAIN.replace("[]", "[7907]"), "hlo", Options("sm_90"))
    shape = weakref.ref(Shape("f32", (7907,)))
    chain()
    gc.collect()  # frees the tuples, whose keys in the table of shapes hold their elements
    gc.collect()
    assert shape() is None
