"""Gathers the forms of all dialects' ops into one table."""

from typing import Any

from hlod_ir.core import Op
from hlod_ir.dialects import lmhlo, mhlo, standard, tfrt
from hlod_ir.forms import Form

FORMS: dict[str, Form] = {**standard.FORMS, **mhlo.FORMS, **lmhlo.FORMS, **tfrt.FORMS}


def operands_of(op: Op) -> dict[str, Any]:
    """Returns the op's operands by the names that its form gives them: a Value each, or a list of them."""
    return FORMS[op.name].group(op)
