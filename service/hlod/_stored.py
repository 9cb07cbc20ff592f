"""Uses an executable in a service's store. The store is a cache, so what it has dropped is sent again."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from hlod._errors import InvalidInputs, NotFound
from hlod._executable import Inputs
from hlod._inputs import Uploaded
from hlod._service import ContextService, Payload, Service
from hlod_schemas.executables import CompileOptions, Stage
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import RunOptions, RunTensors
from hlod_schemas.tensor_files import REFERENCE_PREFIX, dump_tensors
from hlod_schemas.tensors import Tensor

T = TypeVar("T")


class StoredExecutable:
    """The handle of an executable that a service keeps. Making one compiles the module."""

    def __init__(self, service: Service, source: bytes, options: CompileOptions) -> None:
        self._service, self._source = service, source
        self.description = service.compile(source, options)
        self._id, self._options = self.description.id, options.model_copy(update={"target": self.description.target})

    def run(self, inputs: Inputs, options: RunOptions) -> bytes:
        payload = _payload(inputs)
        try:
            return self._with_id(lambda id: self._service.run(id, payload, options))
        except InvalidInputs as error:
            if error.problem.type != ErrorCode.UNKNOWN_TENSOR.type:
                raise
        for _, tensor in inputs.named("infeed"):
            if isinstance(tensor, Uploaded):
                ensure_stored(self._service, tensor)
        return self._with_id(lambda id: self._service.run(id, payload, options))

    def bundle(self) -> bytes:
        return self._with_id(self._service.bundle)

    def stage(self, stage: Stage) -> str:
        return self._with_id(lambda id: self._service.stage(id, stage))

    def use_in(self, contexts: ContextService, use: Callable[[str], T]) -> T:
        return self._with_id(use)

    def _with_id(self, use: Callable[[str], T]) -> T:
        try:
            return use(self._id)
        except NotFound:
            self._id = self._service.compile(self._source, self._options).id
        return use(self._id)


def ensure_stored(service: Service, tensor: Uploaded, on_sent: Callable[[int], object] = lambda _: None) -> None:
    if not service.has_tensor(tensor.ref):
        service.upload(tensor, on_sent)


def _payload(inputs: Inputs) -> Payload:
    if inputs.plain == "random":  # which only JSON can ask for
        fields = RunTensors(inputs="random", infeed=[Tensor.from_array(np.asarray(each)) for each in inputs.feed])
        return Payload("json", fields.model_dump_json().encode())
    named = dict(inputs.named("infeed"))
    arrays = {name: tensor for name, tensor in named.items() if not isinstance(tensor, Uploaded)}
    references = {REFERENCE_PREFIX + name: tensor.ref for name, tensor in named.items() if isinstance(tensor, Uploaded)}
    return Payload("safetensors", dump_tensors(arrays, references))
