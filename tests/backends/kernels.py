"""Kernels written op by op, so that the backends and the emulator are tested without the rest of the compiler."""

from contextlib import contextmanager
from functools import cache

import numpy as np

from hlod_compiler import backends
from hlod_ir import core
from hlod_ir.core import Region
from hlod_ir.types import I1, I32, INDEX, SCALARS, memref, vector
from hlod_runtime.devices import open_device
from hlod_runtime.devices.calls import Launch
from hlod_targets import TARGETS


class Kernel:
    """Its arguments are given as (element, size) pairs."""

    def __init__(self, *arguments, blocks=1, threads=1, name="kernel", index_bitwidth=32, noalias=True):
        self.region = Region([memref((size,), SCALARS[element]) for element, size in arguments])
        self.arguments = self.region.arguments
        self.op = core.function(name, self.region, op_name="gpu.func")
        promises = {"llvm.align": 16, **({"llvm.noalias": True} if noalias else {})}
        self.op.attrs |= {"blocks": blocks, "threads": threads, "index_bitwidth": index_bitwidth}
        self.op.attrs["arg_attrs"] = [promises for _ in arguments]

    def add(self, name, *operands, type=None, **attrs):
        """The result has the type of the last operand, unless told. A number stands for a constant of the first's."""
        operands = [self.constant(v, operands[0].type) if isinstance(v, int | float) else v for v in operands]
        return self.region.add(name, operands, [type or operands[-1].type], attrs).result

    def do(self, name, *operands, **attrs):
        self.region.add(name, operands, (), attrs)

    def constant(self, value, type=INDEX):
        return self.add("arith.constant", type=type, value=value)

    def thread(self):
        return self.add("gpu.thread_id", type=INDEX)

    def block(self):
        return self.add("gpu.block_id", type=INDEX)

    def position(self, lanes=0):
        first = self.add("arith.muli", self.block(), self.op.attrs["threads"])
        return self.add("arith.muli", self.add("arith.addi", first, self.thread()), lanes or 1)

    def less(self, left, right):
        return self.add("arith.cmpi", left, right, type=I1, predicate="slt")

    def load(self, buffer, index, lanes=0):
        element = buffer.type.element
        return self.add("vector.load" if lanes else "memref.load", buffer, index, type=shaped(element.text, lanes))

    def store(self, value, buffer, index):
        self.do("vector.store" if value.type.shape else "memref.store", value, buffer, index)

    def shared(self, element, size):
        return self.add("gpu.workgroup_buffer", type=memref((size,), SCALARS[element]))

    def shuffle(self, value, offset):
        return self.add("gpu.shuffle", value, self.constant(offset, I32), type=value.type, width=32)

    @contextmanager
    def inside(self, region):
        outer, self.region = self.region, region
        yield region.arguments
        self.region = outer

    @contextmanager
    def when(self, condition):
        with self.inside(self.region.add("scf.if", [condition], regions=[Region()]).body):
            yield
            self.do("scf.yield")

    def fold(self, lower, upper, step, initial, body):
        """A loop that carries one value."""
        operands = [lower, self.constant(upper), self.constant(step), initial]
        loop = self.region.add("scf.for", operands, [initial.type], regions=[Region([INDEX, initial.type])])
        with self.inside(loop.body) as arguments:
            self.do("scf.yield", body(*arguments))
        return loop.result

    def finish(self):
        self.do("gpu.return")
        return self.op


def shaped(element, lanes):
    return vector(lanes, SCALARS[element]) if lanes else SCALARS[element]


def elementwise(name, sources, target, size, lanes=0, threads=1, **attrs):
    kernel = Kernel(
        *((type, size) for type in (*sources, target)), blocks=size // (lanes or 1) // threads, threads=threads
    )
    at = kernel.position(lanes)
    operands = [kernel.load(argument, at, lanes) for argument in kernel.arguments[:-1]]
    kernel.store(kernel.add(name, *operands, type=shaped(target, lanes), **attrs), kernel.arguments[-1], at)
    return kernel.finish()


def row_sums(rows, columns, threads=128, barrier=True):
    """A block a row: each thread sums its share, then each warp, then the first warp sums the warps."""
    kernel = Kernel(("f32", rows * columns), ("f32", rows), blocks=rows, threads=threads)
    source, target = kernel.arguments
    partial, thread = kernel.shared("f32", threads // 32), kernel.thread()
    row, zero = kernel.add("arith.muli", kernel.block(), columns), kernel.constant(0.0, SCALARS["f32"])

    def add_element(column, total):
        return kernel.add("arith.addf", total, kernel.load(source, kernel.add("arith.addi", row, column)))

    total = kernel.fold(thread, columns, threads, zero, add_element)
    for offset in (16, 8, 4, 2, 1):
        total = kernel.add("arith.addf", total, kernel.shuffle(total, offset))
    with kernel.when(kernel.less(kernel.add("arith.remui", thread, 32), 1)):
        kernel.store(total, partial, kernel.add("arith.divui", thread, 32))
    if barrier:
        kernel.do("gpu.barrier")
    with kernel.when(kernel.less(thread, 1)):
        total = kernel.fold(
            thread, threads // 32, 1, zero, lambda warp, sum: kernel.add("arith.addf", sum, kernel.load(partial, warp))
        )
        kernel.store(total, target, kernel.block())
    return kernel.finish()


@cache
def device_named(name):
    return open_device(name)


def bind(kernel, buffers, device, shared_bytes=0):
    name = kernel.attrs["sym_name"]
    compiled = backends.compile_kernel(kernel, TARGETS[device.target])
    function = device.load_kernel(compiled.files, f"kernels/{name}.{'o' if device.name == 'host' else 'cubin'}", name)
    shape = ((kernel.attrs[size], 1, 1) for size in ("blocks", "threads"))
    return device.launch(function, Launch(*shape, shared_bytes, tuple(buffers)))


def run(kernel, arrays, device_name, shared_bytes=0):
    """Gives the arrays as the kernel leaves them."""
    device = device_named(device_name)
    with device.in_use():
        buffers = [device.allocate(array.nbytes) for array in arrays]
        for buffer, array in zip(buffers, arrays, strict=True):
            device.write(buffer, array.view(np.uint8))
        bind(kernel, buffers, device, shared_bytes)()
        return [device.read(buffer).view(array.dtype) for buffer, array in zip(buffers, arrays, strict=True)]
