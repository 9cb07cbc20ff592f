"""The CPU time of `hlod compile` when a service has every file in its cache, beside that of importing httpx."""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.corpus import ROOT
from benchmarks.figures import Section, at_most, table
from tests.service.processes import LOOPBACK, clean_environment, temporary_site

FILES = 30
_IMPORT, _ONE, _MANY = '`python -c "import httpx"`', "`hlod compile`, 1 file", f"`hlod compile`, {FILES} files"


def cached_compiles(rounds: int = 15) -> Section:
    with temporary_site() as site:
        environment = clean_environment(server=site.start_api().ready().url) | {"no_proxy": LOOPBACK}
        files = _write_modules(site.folder)
        hlod_compile = [sys.executable, "-m", "hlod", "compile", "--target", "sm_90", "-o"]
        commands = {
            _IMPORT: [sys.executable, "-c", "import httpx"],
            _ONE: [*hlod_compile, site.folder / "one.hlod", files[0]],
            _MANY: [*hlod_compile, site.folder / "bundles", *files],
        }
        _cpu_ms(commands[_MANY], environment)  # fills the cache
        turns = [{name: _cpu_ms(command, environment) for name, command in commands.items()} for _ in range(rounds)]
    ms = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    figure = at_most("A cached `hlod compile`, over importing httpx", 2, ms[_ONE] / ms[_IMPORT])
    rows = [(name, each, f"{each / ms[_IMPORT]:.2f}") for name, each in ms.items()]
    return Section([figure], table(["Command", "CPU ms", "Ratio"], rows))


def _write_modules(folder: Path) -> list[Path]:
    """Writes copies of an example under different names, so that each is an executable of its own."""
    text, files = (ROOT / "examples" / "softmax.hlo").read_text(), [folder / f"m{n}.hlo" for n in range(FILES)]
    for file in files:
        file.write_text(text.replace("HloModule softmax", f"HloModule {file.stem}"))
    return files


def _cpu_ms(command: Sequence[str | Path], environment: dict[str, str]) -> float:
    with subprocess.Popen(command, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return (usage.ru_utime + usage.ru_stime) * 1000
