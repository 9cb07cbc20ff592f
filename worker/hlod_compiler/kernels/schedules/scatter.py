"""Scatter: a thread for each element of the updates, into outputs that already hold the operands.

Take the gradient of an embedding, which adds `f32[8192,768]` into `f32[50257,768]` at 8,192 row numbers. Thread n takes
the element in row n // 768 and column n % 768 of the updates, and reads that row's number. If the number is in range,
it adds the element there. Two rows may have one number, so the addition is atomic.
"""

from collections.abc import Callable, Iterator

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, REAL_PART, other_dimensions
from hlod_compiler.kernels.buffers import Buffer, stored_form
from hlod_compiler.kernels.conversions import from_bits, to_bits
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, position_of
from hlod_compiler.kernels.movement import index_vector
from hlod_compiler.kernels.numbers import REGISTER_TYPES, Element, Number, numbers_in, when
from hlod_compiler.kernels.positions import clamped, is_below, number_of, repeat
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_ir.core import Value
from hlod_ir.types import memref

_ATOMICS = {
    **{("add", dtype): "addf" for dtype in ("f16", "bf16", "f32", "f64", "c64", "c128")},
    **{
        (opcode, f"{sign}{bits}"): kind
        for sign in "su"
        for bits in (32, 64)
        for opcode, kind in {
            "add": "addi",
            "and": "andi",
            "or": "ori",
            "maximum": f"max{sign}",
            "minimum": f"min{sign}",
        }.items()
    },
}


class Scatter:
    name = "scatter"

    def __init__(self, machine: Machine, op: Instruction, config: Config | None = None) -> None:
        count, self.op, self.machine = len(op.operands) // 2, op, machine
        self.dims, self.indices, self.updates = op.operands[0].dims, op.operands[count], op.operands[count + 1 :]
        self.size, dtype = self.updates[0].shape.size, self.updates[0].dtype
        combine = op.attrs["to_apply"]
        self.atomic = _ATOMICS.get((combine.lone_opcode, dtype))
        # Where one plain store replaces the old value, whichever thread comes last is right.
        overwrites = combine.root is combine.parameters[-1] and dtype not in REAL_PART
        self.may_collide = not (machine.is_host or op.attrs["unique_indices"] or overwrites)
        # Nothing swaps several values, or 128 bits, in one step: there, as on the host, one thread takes all in turn.
        has_atomic = count == 1 and (self.atomic or ELEMENT_TYPES[dtype].bits <= 64)
        self.in_turn = machine.is_host or (self.may_collide and not has_atomic)
        self.config = config or Config(1 if self.in_turn else machine.threads)
        self.threads = self.config.threads
        self.blocks = min(self.size, 1) if self.in_turn else ceil_div(self.size, self.threads)

    def alternatives(self) -> Iterator[Config]:
        return map(Config, () if self.in_turn else self.machine.block_sizes(128, 1024))

    def emit(self, thread: Thread) -> None:
        if self.in_turn:
            repeat(thread.builder, self.size, lambda position: self._update(thread, position))
        else:
            with thread.item_of_grid(self.size) as position:
                self._update(thread, position)

    def _update(self, thread: Thread, position: Index) -> None:
        (target, fits), combine = self.target(thread, position), self.op.attrs["to_apply"]
        with when(fits):
            new = [thread.emitter.element(update, position) for update in self.updates]
            if self.may_collide and not self.in_turn:
                combine_atomically(thread, combine, thread.outputs[0], target, new[0])
                return
            results = thread.emitter.call(combine, [*[output.load(target) for output in thread.outputs], *new])
            for output, element in zip(thread.outputs, results, strict=True):
                output.store(target, element)

    def target(self, thread: Thread, position: Index) -> tuple[Index, Number]:
        """Where an element goes, and whether the whole of its window lies in the operand."""
        attrs, update_dims = self.op.attrs, self.updates[0].dims
        at, axis, batching = coordinates(position, update_dims), attrs["index_vector_dim"], attrs["input_batching_dims"]
        batch = [at[d] for d in other_dimensions(len(at), attrs["update_window_dims"])]
        target, room = [ZERO] * len(self.dims), list(self.dims)
        spanned = other_dimensions(len(self.dims), attrs["inserted_window_dims"], batching)
        for d, window in zip(spanned, attrs["update_window_dims"], strict=True):
            target[d], room[d] = at[window], self.dims[d] - update_dims[window] + 1
        for d, paired in zip(batching, attrs["scatter_indices_batching_dims"], strict=True):
            target[d] = batch[paired - (paired > axis)]
        fits = Number.of(thread.builder, True, "pred")
        starts = index_vector(thread.emitter, self.indices, batch, axis)
        for d, start in zip(attrs["scatter_dims_to_operand_dims"], starts, strict=True):
            target[d] += clamped(start, room[d])
            fits &= is_below(start, room[d])
        return position_of(target, self.dims), fits


def combine_atomically(thread: Thread, combine: Computation, output: Buffer, target: Index, new: Element) -> None:
    if kind := _ATOMICS.get((combine.lone_opcode or "", new.dtype)):
        _atomic_update(output, target, kind, new)
    else:
        _compare_and_swap(output, target, lambda old: thread.emitter.call(combine, [old, new]))


def _atomic_update(output: Buffer, target: Index, kind: str, new: Element) -> None:
    for offset, number in zip(output.offsets(target), numbers_in([new]), strict=True):
        output.builder.add(
            "memref.atomic_rmw", [number.value, output.memref, number_of(output.builder, offset).value], kind=kind
        )


def _compare_and_swap(output: Buffer, target: Index, combined: Callable[[Element], list[Element]]) -> None:
    """On the element's bits, so that a NaN equals itself and a c64 is one word."""
    builder, dtype, offsets = output.builder, output.shape.dtype, output.offsets(target)
    word = f"u{8 * ELEMENT_TYPES[dtype].nbytes}"
    words = builder.pure("memref.reinterpret_cast", [output.memref], memref((output.shape.size,), REGISTER_TYPES[word]))

    def swapped(old: Value) -> list[Value]:
        bits = Number(builder, old, word)
        (new,) = combined(bits.ne(0) if dtype == "pred" else from_bits(bits, dtype))
        return [stored_form(to_bits(new)).value]

    at = number_of(builder, offsets[0] // len(offsets)).value
    builder.add("memref.generic_atomic_rmw", [words, at], regions=[builder.region([REGISTER_TYPES[word]], swapped)])
