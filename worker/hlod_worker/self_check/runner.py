"""Compiles the programs and runs them on a device, in this process."""

from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

import hlod_compiler as compiler
from hlod_runtime import (
    Bundle,
    Device,
    DeviceFailure,
    DeviceUnavailable,
    Executable,
    gpu_count,
    open_device,
    tune_bundle,
)
from hlod_runtime.devices.attention import CUDNN
from hlod_runtime.problems import problem_key
from hlod_runtime.tensors import Array
from hlod_worker.self_check.comparison import difference
from hlod_worker.self_check.environment import environment_of
from hlod_worker.self_check.program import Program
from hlod_worker.self_check.programs import PROGRAMS
from hlod_worker.self_check.report import CheckResult, NoSuchDevice, Status

_RUNS = ("first", "second")
_LONGEST_DETAIL = 400
_ALL_ENGINES_WRONG = "gives wrong numbers"  # tuning says so in the DeviceUnavailable that it raises


def serve(name: str, pipe: Connection) -> None:
    """Sends what is being checked, or why it cannot be. Then it answers each program's name with its result."""
    try:
        device = open_device(name if name != "auto" else "cuda:0" if gpu_count() else "host")
        environment = environment_of(device)
    except Exception as error:
        pipe.send(NoSuchDevice(str(error)) if isinstance(error, DeviceUnavailable) else Exception(_error_text(error)))
        return
    programs = {program.name: program for program in PROGRAMS}
    with suppress(EOFError, BrokenPipeError):  # the supervisor has gone
        pipe.send((environment, {program.name: program.essential for program in PROGRAMS}))
        while True:
            pipe.send(check_program(programs[pipe.recv()], device))


def check_program(program: Program, device: Device) -> tuple[CheckResult, bool]:
    """Returns the result, and whether this process can be trusted with another program."""
    status: Status
    is_healthy = True
    try:
        detail = _wrong_answer(program, device)
        status = "WRONG" if detail else "ok"
    except DeviceUnavailable as error:  # a job that needs the same is refused, so it gets no wrong answer
        status, detail = "WRONG" if _ALL_ENGINES_WRONG in str(error) else "skipped", _one_line(str(error))
    except Exception as error:
        status, detail, is_healthy = "FAILED", _error_text(error), not isinstance(error, DeviceFailure)
    return CheckResult(program.name, status, detail, program.essential), is_healthy


def prepare(program: Program, target: str) -> compiler.Prepared:
    return compiler.prepare(program.module(), compiler.Options(target, precision=program.precision))


def _wrong_answer(program: Program, device: Device) -> str:
    """Runs the program twice, and describes its first wrong result, or returns "" if there is none.

    The second run replays what the first has captured, with other inputs, so that a stale result shows.
    """
    executable = Executable(compiler.build(prepare(program, device.target)).bundle, device)
    if program.through_cudnn and (device.attention or device.name.startswith("cuda")):
        _choose_cudnn(executable.bundle, device)
    for run, ordinal in enumerate(_RUNS):
        *specs, _ = executable.manifest.parameters
        inputs = [program.draw_inputs(specs, run, replica) for replica in range(program.replicas)]
        infeed, echo = program.draw_infeed(run), np.full(4, run + 1, np.int32)
        results = executable.run_replicas([[*each, echo] for each in inputs], infeed=infeed)
        for replica, result in enumerate(results):
            *outputs, echoed = result.outputs
            found: list[Array] = [*program.observed(outputs), *result.outfeed, echoed]
            expected = [*program.answers(inputs, infeed, replica), echo]
            for number, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
                if fault := difference(actual, wanted, program.tolerance):
                    whose = f" of replica {replica}" * (program.replicas > 1)
                    return f"{ordinal} run, result {number}{whose}: {fault}"
    return ""


def _choose_cudnn(bundle: Bundle, device: Device) -> None:
    """An engine that tuning rejects is never used, so that is a reason to skip the program, and no fault."""
    if not device.attention:
        raise DeviceUnavailable("cuDNN's frontend does not load, so attention runs on hlod's own kernels")
    (problem,) = (each for each in bundle.manifest.problems if each["kind"] == "attention")
    timed = device.plan_counters.candidates_timed
    tune_bundle(bundle, device)
    if device.plan_counters.candidates_timed < timed + 2:
        raise DeviceUnavailable("cuDNN refuses this attention or disagrees with hlod's own kernel, which runs instead")
    device.known_engines[problem_key(problem)] = CUDNN


def _error_text(error: Exception) -> str:
    return _one_line(f"{type(error).__name__}: {error}")


def _one_line(text: str) -> str:
    """Fits a message on one line. A long one keeps both its ends, since the cause often comes last."""
    line, half = " ".join(text.split()), _LONGEST_DETAIL // 2
    return line if len(line) <= _LONGEST_DETAIL else f"{line[:half]} ... {line[-half:]}"
