"""Turns the compiler's and the runtime's exceptions into problem documents for the caller."""

import logging

from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import BadInputs, DeviceFailure, DeviceUnavailable, OutOfMemory
from hlod_runtime.errors import TooMuchCode
from hlod_schemas.problems import Diagnostic, ErrorCode, Failure, Problem
from hlod_targets import UnsupportedCpu

log = logging.getLogger(__name__)


def problem_of(error: Exception) -> Problem:
    match error:
        case Failure():
            return error.problem
        case InvalidModule():
            diagnostics = [Diagnostic(**where._asdict(), message=message) for where, message in error.diagnostics]
            return Failure.from_diagnostics(ErrorCode.INVALID_MODULE, diagnostics).problem
        case TooMuchCode():
            return ErrorCode.OUT_OF_MEMORY.problem(str(error))
        case OutOfMemory():
            return ErrorCode.OUT_OF_MEMORY.problem(f"{error}. HLOD_MAX_RUN_BYTES sets the limit")
        case BadInputs():
            return Failure.from_diagnostics(
                ErrorCode.INVALID_INPUTS, [Diagnostic(message=text) for text in error.faults]
            ).problem
        case DeviceUnavailable() | UnsupportedCpu():
            return ErrorCode.NO_DEVICE.problem(str(error))
        case MemoryError():
            return ErrorCode.OUT_OF_MEMORY.problem(str(error) or "the worker ran out of memory")
    log.error("a job failed unexpectedly", exc_info=error)
    if isinstance(error, DeviceFailure):
        return ErrorCode.DEVICE_FAILED.problem(str(error))
    return ErrorCode.INTERNAL.problem(f"{type(error).__name__}: {error!s:.500}")
