"""Runs small programs on a device, and compares their results with NumPy's. docs/self-check.md is the manual.

It needs only the compiler and the runtime, and it imports them only in the process that it starts.

supervisor ── (a new process) ── runner ── programs/
"""

from hlod_worker.self_check.report import CheckResult, Environment, NoSuchDevice, Report
from hlod_worker.self_check.supervisor import NoSuchProgram, check

__all__ = ["CheckResult", "Environment", "NoSuchDevice", "NoSuchProgram", "Report", "check"]
