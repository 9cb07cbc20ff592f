"""Runs one library call on the device under test, with no compiler."""

import json

import numpy as np

from hlod_ir.library.record import ArrayType
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import DTYPE_NAMES
from tests.runtime.programs import run


def op_text(target, dtype, count, buffers, **parameters):
    fields = ", ".join(f"{name} = {json.dumps(value)}" for name, value in parameters.items())
    return f"""tfrt_gpu.library.call %stream, %ch, args({", ".join(f"%{name}" for name in buffers)})
        {{target = "{target}", type = "{dtype}", count = {count}, parameters = {{{fields}}}}}"""


def run_call(call, *operands, **attributes):
    """Returns the call's results. It also checks that the operands which are not results are left as they were."""
    invocation = call.applied_to([ArrayType(DTYPE_NAMES[x.dtype], x.shape) for x in operands], attributes)
    arrays = dict(zip(call.operands, operands, strict=True))
    for array in call.arrays[len(operands) :]:
        dtype, dims = invocation.type_of(array)
        arrays[array] = np.full(dims, -9, DTYPES[dtype])

    def flipped(array, values):
        """The transpose of a row-major matrix lies in memory as the column-major matrix does."""
        return values.mT.copy() if len(array.dims) == 2 else values

    buffers = {array.name: flipped(array, values) for array, values in arrays.items()}
    found = run(op_text(call.target, invocation.dtype, invocation.count, buffers, **invocation.parameters), **buffers)
    for array in set(call.operands) - set(call.results):
        np.testing.assert_array_equal(found[array.name], buffers[array.name])
    return [flipped(array, found[array.name]) for array in call.results]


def on_stand_ins(request):
    """Says whether the device under test is the CUDA device with stand-ins behind its bindings."""
    return request.config.pluginmanager.has_plugin("tests.runtime.cuda.stand_in")
