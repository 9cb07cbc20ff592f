"""`python -m hlod_worker.self_check` is `hlod doctor --check` for a machine without the service's dependencies."""

import argparse
import sys
from functools import partial

from hlod_worker.self_check import NoSuchDevice, NoSuchProgram, check


def main() -> int:
    parser = argparse.ArgumentParser("python -m hlod_worker.self_check", description="Check a device against NumPy.")
    parser.add_argument("--device", default="auto", help="cuda:N, emulator or host; by default the first GPU, or host")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the programs whose names have this text")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    asked = parser.parse_args()
    try:
        report = check(asked.device, asked.only, None if asked.json else partial(print, flush=True))
    except (NoSuchDevice, NoSuchProgram) as error:
        parser.exit(2, f"error: {error}\n")
    if asked.json:
        print(report.to_json())
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
