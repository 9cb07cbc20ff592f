"""What the tests of plans share: a store, a clock that favours one candidate, and a GEMM as a test case."""

import json
import threading
from dataclasses import dataclass

from tests.runtime import programs
from tests.runtime.programs import OPS, exact, random
from tests.runtime.test_blas import ACTIVATIONS


class Store:
    def __init__(self):
        self.plans, self.puts, self.lock = {}, 0, threading.Lock()

    def get(self, problem, device):
        return self.plans.get((json.dumps(problem), device))

    def put(self, plan):
        self.plans[json.dumps(plan["problem"]), plan["device"]] = json.loads(json.dumps(plan))
        self.puts += 1

    def tuning(self, problem, device):
        return self.lock

    @property
    def only(self):
        (plan,) = self.plans.values()
        return plan


def make_free(device):
    """Returns a function to call from a candidate. A timing in which it was called is 0 ms, and any other 1 ms."""
    calls, time_ms = [], device.time_ms

    def clock(action):
        calls.clear()
        time_ms(action)
        return 0.0 if calls else 1.0

    device.time_ms, device.merge = clock, lambda actions: actions  # a graph would replay the work without the call
    return lambda: calls.append(None)


@dataclass(frozen=True)
class Product:
    """A GEMM. Its buffers are row-major, so each holds the transposes of the matrices that cuBLAS sees."""

    dtype: str = "f32"
    sizes: tuple = (140, 70, 80)
    trans: str = "NN"
    batch: int = 1
    beta: float = 0
    epilogue: str = ""
    padding: int = 4  # elements between the end of a column and the start of the next

    @property
    def shapes(self):
        m, n, k = self.sizes
        return {
            "a": (m, k) if self.trans[0] == "N" else (k, m),
            "b": (k, n) if self.trans[1] == "N" else (n, k),
            "c": (m, n),
        }

    def buffers(self):
        arrays = {
            name: random(self.dtype, self.batch, columns, rows + self.padding, seed=ord(name))
            for name, (rows, columns) in self.shapes.items()
        }
        return arrays | ({"bias": random(self.dtype, self.sizes[0])} if self.epilogue else {})

    def body(self):
        lds = [rows + self.padding for rows, _ in self.shapes.values()]
        form = {}
        if self.epilogue:
            form = {"op": ".epilogue", "tail": f"%bias, CUBLASLT_EPILOGUE_{self.epilogue}"}
        elif self.batch > 1:
            strides = [ld * columns for ld, (_, columns) in zip(lds, self.shapes.values(), strict=True)]
            form = {"op": ".batch", "strides": (*strides, self.batch)}
        return programs.gemm(self.dtype, lds, self.trans, self.sizes, 0.5, self.beta, **form)

    def bundle(self, **manifest):
        return programs.bundle(self.body(), self.buffers(), **manifest)

    def answer(self):
        given = {name: exact(array) for name, array in self.buffers().items()}
        a, b, c = (given[name].mT[:, :rows] for name, (rows, _) in self.shapes.items())
        c[:] = OPS[self.trans[0]](a) @ OPS[self.trans[1]](b) / 2 + self.beta * c
        if self.epilogue:
            c[:] = ACTIVATIONS[self.epilogue](c + given["bias"][:, None])
        return given["c"]

    def check(self, executable):
        programs.assert_close(executable.run(list(self.buffers().values())).outputs[2], self.answer(), self.dtype)
