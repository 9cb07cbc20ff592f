"""Checks an LMHLO module, so that running it cannot touch memory outside its buffers.

The ops that become kernels are checked when they are read back as HLO, by `regions.read_kernel`.
"""

from collections.abc import Iterator

from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.regions import is_kernel
from hlod_compiler.lowering.verify import buffers, collectives, convolution, linear_algebra, runtime
from hlod_compiler.lowering.verify.checks import Check
from hlod_ir import core
from hlod_ir.core import Op, Region
from hlod_ir.diagnostics import Fault, Faults, require
from hlod_ir.verifier import verify_forms

_CHECKS: dict[str, Check] = {
    name: check
    for part in (buffers, linear_algebra, convolution, collectives, runtime)
    for name, check in part.CHECKS.items()
}
_CONTROL_FLOW = ("lmhlo.while", "lmhlo.case")
_TERMINATORS = ("lmhlo.terminator", "func.return")


def verify_lmhlo(module: Op) -> None:
    verify_forms(module)
    verifier = _Verifier(module)
    names: set[str] = set()
    for op in module.body.ops:
        with verifier.faults.at(op.location):
            require(op.name in ("func.func", "memref.global"), f"{op.name} cannot stand outside a function")
            require(op.attrs["sym_name"] not in names, f"@{op.attrs['sym_name']} is defined twice")
            names.add(op.attrs["sym_name"])
            if op.name == "func.func":
                verifier.function(op)
            else:
                buffers.check_global(op)
    verifier.faults.raise_any()


def verify_calls(module: Op) -> None:
    """Checks the library calls in LMHLO that was lowered from verified HLO, which has vouched for the other ops."""
    faults = Faults()
    for function in core.symbols(module).values():
        for op in _outside_kernels(function.body):
            if op.name in _CHECKS and op.name not in buffers.CHECKS:
                with faults.at(op.location):
                    _CHECKS[op.name](op)
    faults.raise_any()


def _outside_kernels(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions if op.name in _CONTROL_FLOW else ():
            yield from _outside_kernels(inner)


class _Verifier:
    def __init__(self, module: Op) -> None:
        self.faults = Faults()
        self.globals = core.symbols(module, "memref.global")

    def function(self, function: Op) -> None:
        require(not function.attrs["result_types"], "a function writes its results to its arguments, and returns none")
        for argument in function.body.arguments:
            shape_of(argument)
        self.region(function.body)

    def region(self, region: Region) -> None:
        for op in region.ops:
            try:
                if op.name in _TERMINATORS:
                    require(op is region.ops[-1], f"{op.name} must be the last op of its region")
                else:
                    self.op(op)
            except Fault as fault:
                self.faults.add(op.location, str(fault))
                if op.results:  # the ops that use them would only repeat the fault
                    self.faults.raise_any()

    def op(self, op: Op) -> None:
        if op.name == "memref.get_global":
            buffers.check_get_global(op, self.globals)
        elif is_kernel(op):
            buffers.check_writable(op)
        else:
            require(op.name in _CHECKS, f"{op.name} cannot stand among a function's ops")
            buffers.check_writable(op)
            _CHECKS[op.name](op)
        for region in op.regions if op.name in _CONTROL_FLOW else ():
            require(not region.arguments, f"the regions of {op.name} take no arguments")
            self.region(region)
