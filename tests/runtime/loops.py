"""Loops and branches in the form that the compiler gives them, over one buffer of bytes.

The buffer holds a float, which the work scales, and then a queue of 32-bit answers to the program's questions.
"""

import numpy as np

from hlod_runtime import Executable
from tests.runtime import programs
from tests.runtime.programs import CARRIED, CHAIN, bundle, copy, function

QUEUE = 40
_WORDS = {"i1": 1, "i32": 4}


def times(factor):
    """Multiplies the float, by a product that both devices can merge."""
    name = f"by{factor}"
    return f"""
        %{name}_1 = tfrt_gpu.mem.allocate %allocator, %stream, i64(4), %ch
        %{name}_x = tfrt_gpu.mem.view %x, ui64(0), ui64(4)
        tfrt_gpu.mem.set %{name}_1, ui32({np.float32(1).view(np.uint32)}), %stream, %ch : ui32
        tfrt_gpu.blas.gemm %blas, %stream, CUBLAS_OP_N, CUBLAS_OP_N, i32(1), i32(1), i32(1), f32(0.0),
            %{name}_1, CUDA_R_32F, i32(1), %{name}_1, CUDA_R_32F, i32(1), f32({factor:e}),
            %{name}_x, CUDA_R_32F, i32(1), CUBLAS_COMPUTE_32F, %algo, %ch"""


def _ask(type):
    """Takes the next answer off the queue. The last one stays for ever."""
    body = f"""
        %front = tfrt_gpu.mem.view %x, ui64(4), ui64({_WORDS[type]})
        %low = tfrt_gpu.mem.view %x, ui64(4), ui64({4 * QUEUE - 4})
        %high = tfrt_gpu.mem.view %x, ui64(8), ui64({4 * QUEUE - 4})
        %taken = tfrt_gpu.mem.allocate %allocator, %stream, i64({_WORDS[type]}), %ch
        %spare = tfrt_gpu.mem.allocate %allocator, %stream, i64({4 * QUEUE - 4}), %ch
        %host = tfrt_gpu.mem.allocate_host %context, i64({_WORDS[type]}), %ch
        {copy("taken", "front")} {copy("spare", "high")} {copy("low", "spare")} {copy("host", "taken")}
        tfrt_gpu.stream.synchronize %stream, %ch
        %answer = tfrt_gpu.mem.load %host, %ch : {type}"""
    return function(f"ask_{type}", ["x"], body, returns=("%answer", type))


class Program:
    """Its methods return the text of an op, and keep the functions that it needs."""

    def __init__(self):
        self.functions = [_ask("i1"), _ask("i32")]

    def ask(self, name, type="i1"):
        return f"%{name} = tfrt.call @ask_{type}(%ch, %stream, %x) : ({CARRIED}) -> ({type})\n"

    def repeat(self, trips, work):
        body, loop = programs.counted_loop(self._name(), trips, work)
        self.functions.append(body)
        return loop + "\n"

    def loop(self, work):
        name, returns = self._name(), ("%ch, %stream, %x, %again", f"{CARRIED}, i1")
        self.functions.append(function(name, ["x"], f"{work} {self.ask('again')}", returns=returns))
        types = f"({CARRIED}) -> ({CARRIED})"
        return f"{self.ask(name)} tfrt.while %{name} @{name}(%ch, %stream, %x) parallel_iterations(1) : {types}\n"

    def case(self, index, *branches):
        names = []
        for work in branches:
            names.append(f"@{(name := self._name())}")
            self.functions.append(function(name, ["x"], work))
        return f"tfrt.case %{index} [{', '.join(names)}] (%ch, %stream, %x) : ({CARRIED}) -> ({CHAIN})\n"

    def switch(self, type, *branches):
        return self.ask(index := self._name(), type) + self.case(index, *branches)

    def load(self, main):
        return Executable(bundle(main, {"x": queue(0)}, "".join(self.functions)), programs.device())

    def _name(self):
        return f"f{len(self.functions)}"


def queue(*answers):
    return np.int32([np.float32(1).view(np.int32), *answers, *[answers[-1]] * (QUEUE - len(answers))])


def product(executable, *answers, **options):
    """Runs the program on these answers, and returns its float."""
    return executable.run([queue(*answers)], **options).outputs[0].view(np.float32)[0]


def nest():
    """Each turn takes one of three branches, of which one is empty, and then runs a counted loop around a loop."""
    program = Program()
    turn = program.switch("i32", times(2), "", times(3)) + program.repeat(2, program.loop(times(5)) + times(7))
    return program.load(program.loop(turn))


NEST_CASES = [  # the answers, and the product
    ((0,), 1),
    ((1, 0, 0, 0, 0), 2 * 49),
    ((1, 1, 1, 1, 0, 1, 0, 0), 125 * 49),
    ((1, -1, 0, 0, 1, 7, 1, 0, 0, 0), 9 * 5 * 49 * 49),
]
