"""Makes and reads arrays whose last dimension is being sorted."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import inverse, other_dimensions


def as_rows(x: Instruction, dimension: int) -> Instruction:
    """Moves a dimension to the end."""
    return build.transpose(x, (*other_dimensions(x.shape.rank, [dimension]), dimension))


def from_rows(x: Instruction, dimension: int) -> Instruction:
    """Moves the last dimension back to where `as_rows` took it from."""
    return build.transpose(x, inverse((*other_dimensions(x.shape.rank, [dimension]), dimension)))


def positions_in(x: Instruction) -> Instruction:
    """Gives each element's position in its row."""
    return build.iota("s32" if x.dims[-1] < 1 << 31 else "s64", x.dims, x.shape.rank - 1)


def take(x: Instruction, positions: Instruction) -> Instruction:
    """Gives the elements of each row at that row's positions."""
    last = x.shape.rank - 1
    if x.opcode == "iota" and x.attrs["iota_dimension"] == last:
        return build.convert(positions, x.dtype)
    return build.op(
        "gather",
        x,
        positions,
        offset_dims=(),
        collapsed_slice_dims=(last,),
        start_index_map=(last,),
        operand_batching_dims=tuple(range(last)),
        start_indices_batching_dims=tuple(range(last)),
        index_vector_dim=last + 1,
        slice_sizes=(1,) * x.shape.rank,
    )
