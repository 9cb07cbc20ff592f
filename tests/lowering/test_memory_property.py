"""No buffer is overwritten while it is live, in random modules of loops, branches, updates and aliases.

Values are symbols. The module is evaluated once as HLO, and once as LMHLO in a memory that holds a symbol in each byte.
"""

import itertools
import random
import zlib

import numpy as np
import pytest

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Module
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.memory.plan import plan_memory
from hlod_compiler.lowering.regions import is_kernel, read_kernel
from hlod_compiler.lowering.signature import read_signature
from hlod_compiler.lowering.to_lmhlo import to_lmhlo
from hlod_ir.diagnostics import Location

SIZES = (3, 40, 100)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = itertools.count(1)

    def op(self, *arguments, **attrs):
        made = build.op(*arguments, **attrs)
        made.location = Location(next(self.lines))
        return made

    def pick(self, pool, size=None):
        fitting = [x for x in pool if size in (None, x.shape.size)]
        if not fitting:
            return self.op("iota", shape=Shape("s32", (size,)), iota_dimension=0)
        return self.random.choice(fitting[-self.random.choice((2, 5, 100)) :])

    def several(self, pool):
        return build.make_tuple(self.pick(pool) for _ in range(self.random.randint(1, 4)))

    def scalar(self, pool):
        return self.op("reshape", self.op("slice", self.pick(pool), slice=((0, 1, 1),)), shape=Shape("s32"))

    def grow(self, pool, depth):
        for _ in range(self.random.randint(0, 8)):
            x, kind = self.pick(pool), self.random.randrange(8 if depth else 6)
            if kind < 2:
                pool.append(self.op("add", x, self.pick(pool, x.shape.size)))
            elif kind == 2:
                pool.append(self.op("reverse", x, dimensions=(0,)))
            elif kind == 3:
                pool.append(self.op("broadcast", self.scalar(pool), shape=Shape("s32", (self.random.choice(SIZES),))))
            elif kind == 4:
                update = self.pick(pool, self.random.choice((3, x.shape.size)))
                pool.append(self.op("dynamic-update-slice", x, update, self.scalar(pool)))
            elif kind == 5:
                pool.append(self.op("bitcast", x, shape=x.shape))
            else:
                pool += build.leaves((self.loop if kind == 6 else self.conditional)(pool, depth - 1))
        return pool

    def function(self, argument, result, depth):
        def body(state):
            given = build.leaves(state)
            pool = self.grow(list(given), depth)
            kept = [x if self.random.random() < 0.2 else None for x in given] if argument == result else []
            leaves = itertools.zip_longest(result.leaves(), kept)
            return build.make_tuple(same or self.pick(pool, leaf.size) for leaf, same in leaves)

        return build.computation("f", [argument], body)

    def loop(self, pool, depth):
        state = self.several(pool)

        def test(given):
            inner = self.grow(build.leaves(given), 0)
            return self.op("compare", self.scalar(inner), self.scalar(inner), direction="LT")

        condition = build.computation("test", [state.shape], test)
        body, trips = self.function(state.shape, state.shape, depth), self.random.choice((None, None, None, 0, 2, 3, 5))
        return self.op("while", state, condition=condition, body=body, trip_count=trips)

    def conditional(self, pool, depth):
        operands, result = [self.several(pool) for _ in range(3)], self.several(pool).shape
        branches = tuple(self.function(operand.shape, result, depth) for operand in operands)
        return self.op("conditional", self.scalar(pool), *operands, branch_computations=branches)

    def module(self):
        parameters = [build.parameter(n, Shape("s32", (self.random.choice(SIZES),))) for n in range(4)]
        pool = self.grow(self.grow(list(parameters), 2), 2)
        root = build.make_tuple([*self.several(pool).operands, *pool[-2:]])
        aliases = {}
        for position, result in enumerate(root.operands):
            number = self.random.randrange(4)
            if parameters[number].shape == result.shape and number not in aliases.values():
                aliases[position] = number
        shapes = tuple(parameter.shape for parameter in parameters)
        return Module("m", Computation("main", parameters, root), shapes, root.shape, aliases)


def symbol(line, inputs):
    return zlib.crc32(repr((line, inputs)).encode())


def goes_on(flag, turn):
    return turn < 3 and flag % 4


def evaluate(computation, *arguments):
    values = dict(zip(computation.parameters, arguments, strict=True))
    for op in computation.instructions():
        inputs = [values[operand] for operand in op.operands]
        if op.opcode == "while":
            state, turn, trips = inputs[0], 0, op.attrs["trip_count"]
            while goes_on(evaluate(op.attrs["condition"], state), turn) if trips is None else turn < trips:
                state, turn = evaluate(op.attrs["body"], state), turn + 1
            values[op] = state
        elif op.opcode == "conditional":
            values[op] = evaluate(op.callees[inputs[0] % 3], inputs[1 + inputs[0] % 3])
        elif op.opcode in ("get-tuple-element", "bitcast"):
            values[op] = inputs[0][op.attrs["index"]] if op.attrs else inputs[0]
        elif op.opcode != "parameter":
            values[op] = inputs if op.opcode == "tuple" else symbol(op.location.line, inputs)
    return values[computation.root]


class Machine:
    def __init__(self, arguments):
        self.memory = {argument: np.full(argument.type.nbytes, -1) for argument in arguments}
        self.turns = []  # that each running loop has begun

    def cells(self, memref):
        root, offset, nbytes = extent(memref)
        assert offset % (256 if nbytes >= 256 else 16) == 0
        assert offset + nbytes <= root.type.nbytes
        return self.memory[root][offset : offset + nbytes]

    def read(self, memref):
        (value,) = set(self.cells(memref).tolist())
        return value

    def run(self, region):
        for op in region.ops:
            if "trip_count" in op.attrs:
                for _ in range(op.attrs["trip_count"]):
                    self.run(op.regions[1])
            elif op.name == "lmhlo.while":
                self.turns.append(0)
                self.run(op.regions[0])
                while self.begins_a_turn(op):
                    self.run(op.regions[1])
                    self.run(op.regions[0])
                self.turns.pop()
            elif op.name == "lmhlo.case" and op.operands[0].type.nbytes == 1:  # an unrolled loop's second turn
                self.run(op.regions[0 if self.begins_a_turn(op) else 1])
            elif op.name == "lmhlo.case":
                self.run(op.regions[self.read(op.operands[0]) % 3])
            elif is_kernel(op):
                self.launch(op)

    def begins_a_turn(self, op):
        begins = bool(goes_on(self.read(op.operands[0]), self.turns[-1]))
        self.turns[-1] += begins
        return begins

    def launch(self, op):
        computation, inputs, (output,), *_ = read_kernel(op)
        opcode, values = computation.root.opcode, [self.read(memref) for memref in inputs]
        for position, memref in enumerate(inputs):
            if np.shares_memory(self.cells(memref), self.cells(output)):
                assert extent(memref) == extent(output)
                assert opcode == "add" or (opcode, position) == ("dynamic-update-slice", 0)
        self.cells(output)[:] = values[0] if opcode == "copy" else symbol(op.location.line, values)


@pytest.mark.parametrize("batch", range(4))
def test_buffers_keep_their_values_while_they_are_live(batch):
    for seed in range(60 * batch, 60 * batch + 60):
        module = Generator(seed).module()
        expected = evaluate(module.entry, *range(4))
        loops = [op for each in module.sequences() for op in each.instructions() if op.opcode == "while"]
        unrolled = random.Random(seed).sample(loops, len(loops) // 2)
        function = to_lmhlo(module, plan_memory(module, unrolled=unrolled)).body.ops[-1]
        machine = Machine(function.body.arguments)
        roles = list(zip(function.body.arguments, read_signature(function).arguments, strict=True))
        for value, argument in roles:
            if argument.parameter is not None:
                machine.cells(value)[:] = argument.parameter
        machine.run(function.body)
        results = {argument.result: machine.read(value) for value, argument in roles if argument.result is not None}
        assert results == dict(enumerate(expected)), f"seed {seed}"
        assert {a.result: a.parameter for _, a in roles if None not in (a.result, a.parameter)} == module.aliases
