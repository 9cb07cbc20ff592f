"""Lets a dot or a convolution find the neighbours that its library call can absorb, and replace them."""

from collections.abc import Sequence

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.options import Options
from hlod_ir.diagnostics import NOWHERE


class Editor:
    """Edits one computation.

    A replaced instruction keeps its identity, so its users, which are found once, stay right.
    """

    def __init__(self, computation: Computation, options: Options) -> None:
        walk = computation.walk()
        self._users, self._known = walk.users(), set(walk.order)
        self._kept = {computation.root}  # what the caller or a library call reads, and so must stay as it is
        self.options = options

    def users(self, x: Instruction) -> Sequence[Instruction]:
        """Returns the users of `x` that may be absorbed, which is none at all if `x` must be kept."""
        return () if x in self._kept else self._users.get(x, ())

    def sole_user(self, x: Instruction) -> Instruction | None:
        users = self.users(x)
        return users[0] if len(users) == 1 and users[0].operands.count(x) == 1 else None

    def is_shared(self, x: Instruction) -> bool:
        return len(self._users.get(x, ())) > 1

    def precision(self, contraction: Instruction) -> tuple[str, str]:
        """Returns the precision of both operands.

        It is always explicit, since a library call without one may not use TF32.
        """
        algorithm = contraction.attrs.get("algorithm")
        exact = algorithm not in (None, "unset", "dot_tf32_tf32_f32")
        highest = exact or "highest" in (self.options.precision, *contraction.attrs["operand_precision"])
        return ("highest", "highest") if highest else ("default", "default")

    def replace(self, old: Instruction, new: Instruction, origin: Instruction) -> None:
        """Turns `old` into `new`, which must be a new instruction.

        What was made for it takes the location of `origin`.
        """
        for made in postorder([new], self._known):
            self._known.add(made)
            self._kept.update(made.operands)
            if made.location is NOWHERE:
                made.location = origin.location
        old.become(new)
        old.location = new.location
