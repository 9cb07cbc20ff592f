"""The CPU time that a worker's new child costs until it can take a job."""

import os
import signal
from pathlib import Path

from benchmarks.figures import Figure, Section, table
from tests.service import programs
from tests.service.processes import Node, temporary_site, until

_REPLACEMENTS = 10
_GOAL_SECONDS = 1


def replacement() -> Section:
    with temporary_site() as site:
        api = site.start_api().ready()
        first = _cpu_seconds(api)
        for _ in range(_REPLACEMENTS):
            _replace_child(api)
        each = (_cpu_seconds(api) - first) / _REPLACEMENTS
        programs.assert_works(api)
    what = "CPU time of a new child process, until it takes a job"
    figure = Figure(what, f"at most {_GOAL_SECONDS} s", f"{each:.2f} s", each <= _GOAL_SECONDS)
    rows = [("The fork server and the first child", first), ("Each further child", each)]
    return Section([figure], table(["Start of", "CPU s"], rows))


def _replace_child(api: Node) -> None:
    (old,) = until(api.workers)
    os.kill(old["pid"], signal.SIGKILL)
    until(lambda: any(each["pid"] != old["pid"] for each in api.workers()), "a new child")


def _cpu_seconds(api: Node) -> float:
    """Adds up the time of the fork server and of all that it has forked, dead or alive."""
    stats = [Path(f"/proc/{pid}/stat").read_text() for pid in (api.fork_server(), *api.children())]
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])  # utime to cstime
    return ticks / os.sysconf("SC_CLK_TCK")
