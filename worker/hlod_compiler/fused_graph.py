"""Describes a module's graph after fusion, with the kernels that each op became. It is the stage `graph`."""

import json
from collections import Counter
from typing import Any

from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.hlo.printer import Names
from hlod_ir.core import Op

_Kernels = dict[tuple[int, ...], dict[str, None]]  # the names of an instruction's kernels, by its number


def number_instructions(module: Module) -> None:
    """Gives each instruction a path of its own, which the launches that it is lowered to keep in their locations."""
    instructions = (op for computation in module.computations() for op in computation.instructions())
    for number, op in enumerate(instructions):
        op.location = op.location._replace(path=(number,))


def print_graph(module: Module, lowered: Op) -> str:
    """Returns JSON with the entry and then the computations of its loops and branches, named as in the stage hlo."""
    kernels: _Kernels = {}
    for op in lowered.walk():
        if op.name == "gpu.launch_func":
            kernels.setdefault(op.location.path, {})[op.attrs["kernel"].name] = None
    names = Names()
    for computation in (module.entry, *module.computations()):
        names.of(computation, computation.name)
    called = {callee for each in module.computations() for op in each.instructions() for callee in _bodies(op)}
    computations = [
        {"name": names.of(computation, ""), "nodes": _nodes(computation, names, kernels)}
        for computation in (module.entry, *(each for each in module.computations() if each in called))
    ]
    return json.dumps({"computations": computations}) + "\n"


def _nodes(computation: Computation, computations: Names, kernels: _Kernels) -> list[dict[str, Any]]:
    names, nodes = Names(), []
    node_of: dict[Instruction, str] = {}
    for op in computation.instructions():
        node_of[op] = names.of(op, op.name or op.opcode)
        if _is_only_a_view(op) and op is not computation.root and op.location.path not in kernels:
            node_of[op] = node_of[op.operands[0]]
            continue
        fused = op.callees[0].instructions() if op.opcode == "fusion" else []
        nodes.append(
            {
                "name": node_of[op],
                "op": op.opcode,
                "target": op.attrs.get("custom_call_target"),
                "shape": str(op.shape),
                "operands": list(dict.fromkeys(node_of[operand] for operand in op.operands)),
                "fused": Counter(each.opcode for each in fused if each.opcode not in ("parameter", "tuple")),
                "kernels": list(kernels.get(op.location.path, ())),
                "calls": [computations.of(callee, "") for callee in _bodies(op)],
            }
        )
    return nodes


def _bodies(op: Instruction) -> list[Computation]:
    return op.callees if op.opcode in ("while", "conditional") else []


def _is_only_a_view(op: Instruction) -> bool:
    """Says whether an op only renames bytes. The elements of a loop's state stay, since they are its parameters."""
    if op.opcode == "get-tuple-element":
        return op.operands[0].opcode != "parameter"
    return op.opcode in ("bitcast", "reshape")
