"""A pytest plugin that puts stand-ins behind the CUDA bindings, so that `cuda:0` opens with no GPU.

cuDNN is the real one, choosing and building plans for a described H100. Only running a plan is stood in for: its
operation graph is worked through on the host, from the attributes that cuDNN was given.
"""

import math
from functools import partial

import numpy as np

from hlod_runtime import open_device
from hlod_runtime.devices.convolution import Convolution, TensorLayout
from hlod_runtime.devices.cuda import convolution, cudnn, device
from hlod_runtime.devices.host import memory
from hlod_runtime.enums import CUDNN_DTYPES
from tests.runtime.cuda import graphs, libraries, machine, nccl_stand_in
from tests.runtime.cuda.h100 import H100
from tests.runtime.programs import exact

KINDS = {"FORWARD": "forward", "BACKWARD_DATA": "backward_input", "BACKWARD_FILTER": "backward_filter"}
given = {}  # each descriptor's kind and attributes, by its address


def remember(initialize, descriptor, kind, **attributes):
    def plain(value):
        if isinstance(value, list):
            return [plain(each) for each in value]
        return given[value.address] if isinstance(value, cudnn.Descriptor) else getattr(value, "address", value)

    initialize(descriptor, kind, **attributes)
    given[descriptor.address] = {"kind": kind, **{name: plain(value) for name, value in attributes.items()}}


class Execution:
    def __init__(self, pack):
        self.pointers = dict(zip(pack["UNIQUE_IDS"], pack["DATA_POINTERS"], strict=True))
        self.virtual = {}

    def run(self, operations):
        for operation in operations:
            (self.pointwise if operation["kind"] == "OPERATION_POINTWISE" else self.convolve)(operation)

    def array(self, tensor):
        dims, dtype = tensor["DIMENSIONS"], CUDNN_DTYPES[f"CUDNN_{tensor['DATA_TYPE']}"]
        if tensor["IS_VIRTUAL"]:
            return self.virtual.setdefault(tensor["UNIQUE_ID"], np.zeros(dims))
        flat = machine.on_device(self.pointers[tensor["UNIQUE_ID"]], dtype, math.prod(dims))
        return np.lib.stride_tricks.as_strided(flat, dims, [stride * flat.itemsize for stride in tensor["STRIDES"]])

    def pointwise(self, operation):
        result = operation["ALPHA1"] * exact(self.array(operation["XDESC"]))
        if operation["PW_DESCRIPTOR"]["MODE"] == "POINTWISE_RELU_FWD":
            result = np.maximum(result, 0)
        else:
            result += operation["ALPHA2"] * exact(self.array(operation["BDESC"]))
        self.array(operation["YDESC"])[:] = result

    def convolve(self, operation):
        window, host = operation["CONV_DESC"], open_device("host")
        assert (operation["ALPHA"], operation["BETA"], window["PRE_PADDINGS"]) == (1, 0, window["POST_PADDINGS"])
        arrays = {name: self.array(operation.get(name.upper()) or operation[f"D{name.upper()}"]) for name in "xwy"}
        buffers = {name: host.allocate(8 * array.size) for name, array in arrays.items()}
        copies = {name: memory.array_of(buffers[name], "f64", array.shape) for name, array in arrays.items()}
        for name, copy in copies.items():
            copy[:] = arrays[name]
        problem = Convolution(
            KINDS[operation["kind"].removeprefix("OPERATION_CONVOLUTION_")],
            *(
                TensorLayout("f64", copy.shape, tuple(stride // 8 for stride in copy.strides))
                for copy in copies.values()
            ),
            *(window[name] for name in ("FILTER_STRIDES", "PRE_PADDINGS", "DILATIONS")),
            reversed=window["CONV_MODE"] == "CONVOLUTION",
        )
        plan = host.convolutions.build(problem, next(host.convolutions.candidates(problem)))
        plan.bind(buffers, host.allocate(plan.workspace_bytes))()
        arrays[problem.written][:] = copies[problem.written]


def execute(stream, plan, pack):
    operations = given[plan]["ENGINE_CONFIG"]["ENGINE"]["OPERATION_GRAPH"]["OPS"]
    machine.enqueue(stream, partial(Execution(given[pack]).run, operations))


def pytest_configure():
    machine.install()
    nccl_stand_in.install()
    graphs.install()
    libraries.install()
    initialize = cudnn.Descriptor.__init__
    cudnn.Descriptor.__init__ = lambda *arguments, **attributes: remember(initialize, *arguments, **attributes)
    cudnn.create_handle = lambda stream: stream
    cudnn.library().cudnnBackendExecute = execute
    device.CudaConvolutions = partial(convolution.CudaConvolutions, described=H100)
