"""Checks that each op has the operands, attributes, regions and results of its form. Shapes are the compiler's job."""

from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, Faults
from hlod_ir.dialects import FORMS


def verify_forms(module: Op) -> None:
    faults = Faults()
    for op in module.walk():
        try:
            verify_form(op)
        except Fault as fault:
            faults.add(op.location, str(fault))
    faults.raise_any()


def verify_form(op: Op) -> None:
    form = FORMS[op.name]
    for name, required, kind in form.known_attrs:
        if name not in op.attrs:
            if required:
                raise Fault(f"{op.name} needs the attribute {name}")
        elif not isinstance(op.attrs[name], kind):
            raise Fault(f"the attribute {name} of {op.name} has the wrong kind of value")
    groups = form.group(op)
    for operand in form.operands:
        for value in groups[operand.name] if operand.variadic else [groups[operand.name]]:
            if operand.type and operand.type not in (value.type.kind, value.type.text):
                raise Fault(f"the operand {operand.name} of {op.name} must be {operand.type}, not {value.type}")
    if form.regions is not None and len(op.regions) != form.regions:
        raise Fault(f"{op.name} takes {form.regions} regions, but has {len(op.regions)}")
    if form.results is not None and tuple([result.type for result in op.results]) != form.results:
        raise Fault(f"the results of {op.name} must be {list(form.results)}")
