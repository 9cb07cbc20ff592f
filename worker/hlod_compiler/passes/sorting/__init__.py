"""Decides how each sort is done: as a selection, a merge sort, a radix sort or a network."""

from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.options import Options
from hlod_compiler.passes.rewrite import rewrite
from hlod_compiler.passes.sorting.fusions import as_fusion
from hlod_compiler.passes.sorting.keys import keys_of
from hlod_compiler.passes.sorting.selection import Users, select_sliced_end
from hlod_compiler.passes.sorting.ties import without_ties


def plan_sorts(module: Module, options: Options) -> None:
    for computation in module.sequences():
        if sorts := computation.find("sort"):
            users = _users(computation)
            for sort in sorts if options.optimize else ():
                if keys := keys_of(sort.attrs["to_apply"]):
                    select_sliced_end(sort, keys, users)
            rewrite(computation, partial(_planned, options, _users(computation)), ["sort"])


def _users(computation: Computation) -> Users:
    """Gives each op's users. The root counts as read by a tuple."""
    users = computation.users().copy()
    users[computation.root] = [*users[computation.root], build.make_tuple([computation.root])]
    return users


def _planned(options: Options, users: Users, op: Instruction) -> Instruction | None:
    if op.opcode != "sort" or not users[op]:  # one that nothing reads has been made here, for the network
        return None
    is_taken_apart = all(user.opcode == "get-tuple-element" for user in users[op])
    wanted = {user.attrs["index"] for user in users[op]} if is_taken_apart else range(len(op.operands))
    keys = keys_of(op.attrs["to_apply"]) if options.optimize else None
    if keys and (fused := as_fusion(op, keys, wanted, options.machine)):
        return fused
    return build.assemble(op.shape, build.leaves(without_ties(op))) if op.attrs["is_stable"] else None
