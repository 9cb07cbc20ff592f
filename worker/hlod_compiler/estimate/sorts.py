"""How a bitonic sort's steps are spread over its launches. In each step, every element is compared with one other.

The first launch sorts each tile in shared memory. Each later stage takes one launch for every step that reaches across
tiles, and then one for all its steps within a tile.
"""

from collections.abc import Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.kernels import Kernel


def stages_of(sort: Instruction) -> int:
    """Gives the number of stages in a sort's network. Each doubles the length of the sorted runs."""
    return (_length(sort) - 1).bit_length()


def steps_by_launch(stages: int, tile: int) -> list[int]:
    """Gives the number of steps that each launch runs, for tiles of `tile` elements."""
    within = min(tile.bit_length() - 1, stages)
    later = [steps for across in range(1, stages - within + 1) for steps in [1] * across + [within]]
    return [within * (within + 1) // 2, *later]


def steps_by_kernel(sort: Instruction, launches: Sequence[Kernel]) -> dict[str, int]:
    """Gives the steps of each of hlod's kernels for a sort, by its name. A block of the first one takes one tile."""
    padded = sort.operands[0].shape.size // _length(sort) << stages_of(sort)
    tile = 1 << (-(-padded // launches[0].blocks) - 1).bit_length()
    steps = steps_by_launch(stages_of(sort), tile)
    return {kernel.name: 1 for kernel in launches} | {launches[-1].name: steps[-1], launches[0].name: steps[0]}


def _length(sort: Instruction) -> int:
    return max(int(sort.operands[0].dims[sort.attrs["dimensions"][0]]), 1)
