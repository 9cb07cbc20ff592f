"""The section `attention`: the kernel's inner loop for sm_80, beside that of flash attention in Triton."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import hlod_compiler
from benchmarks import corpus, peer
from benchmarks.figures import Figure, Section, at_most, table
from hlod_runtime import Executable
from hlod_runtime.bundle import Bundle
from hlod_runtime.devices.emulator import EmulatorDevice
from hlod_runtime.dtypes import DTYPES

_PROGRAMS = {"attention": ("bench", 64), "attention_long": ("wide", 128)}  # their corpora and head sizes
_INSTRUCTION = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4}\*/\s+(@\S+ )?([\w.]+)(?:[^;]*\((\.L_\w+)\))?", re.MULTILINE)
_WORK = ("HMMA", "LDGSTS")
_FEW_TOKENS = 256


def inner_loop() -> Section:
    rows, ratios, faults = [], [], 0
    for name, (folder, size) in _PROGRAMS.items():
        (program,) = (each for each in corpus.read(corpus.shared(f"corpus/{folder}")) if each.name == name)
        bundle = _compiled(program.text)
        (kernel,) = bundle.manifest.kernels
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(bundle.files[f"kernels/{kernel.name}.cubin"])
            *theirs, ours = (one_turn(listing) for listing in peer.triton_attention(size, file.name))
        best, own = min(map(_per_product, theirs)), _per_product(ours)
        conflicts = _bank_conflicts(program.text, bundle)
        rows.append(
            (name, size, ours.total(), ours["HMMA"], own, best, kernel.registers, kernel.spill_bytes, conflicts)
        )
        ratios.append(own / best)
        faults += kernel.spill_bytes + conflicts
    header = ["Program", "Head", "Instructions", "HMMA", "For each", "Triton", "Registers", "Spills", "Bank conflicts"]
    figures = [
        at_most("Attention's instructions for each HMMA, over Triton's", 1.25, max(ratios)),
        Figure("Attention's spills and bank conflicts", "none", str(faults or "none"), not faults),
    ]
    return Section(figures, table(header, rows))


def one_turn(listing: str) -> Counter[str]:
    """Counts the instructions on the shortest way round the innermost loop that does all its products and copies."""
    lines = _INSTRUCTION.findall(listing)
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    loops = [(labels[to], at) for at, (*_, op, to) in enumerate(lines) if op.startswith("BRA") and labels[to] < at]
    loops = [(first, last) for first, last in loops if any("HMMA" in op for _, _, op, _ in lines[first:last])]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    ways: dict[int, list[Counter[str]]] = {first: [Counter()]}
    for at in range(first, last + 1):
        if at in ways:
            _, predicate, op, to = lines[at]
            so_far = min(ways[at], key=lambda way: (-sum(way[each] for each in _WORK), way.total()))
            so_far = so_far + Counter([op.split(".")[0]] if op else [])
            always_jumps = op == "BRA" and not predicate
            for following in [at + 1] * (not always_jumps) + ([labels[to]] if op == "BRA" else []):
                ways.setdefault(following, []).append(so_far)
    return so_far


def _per_product(turn: Counter[str]) -> float:
    return turn.total() / turn["HMMA"]


def _compiled(text: str, target: str = "sm_80") -> Bundle:
    return hlod_compiler.build(hlod_compiler.prepare(text, hlod_compiler.Options(target))).bundle


def _bank_conflicts(text: str, bundle: Bundle) -> int:
    """Counts them in the emulator, for the same program with fewer tokens."""
    tokens, emulator = bundle.manifest.parameters[0].shape[1], EmulatorDevice()
    small = _compiled(re.sub(rf"\b{tokens}\b", str(_FEW_TOKENS), text), emulator.target)
    inputs = [np.ones(spec.shape, DTYPES[spec.dtype]) for spec in small.manifest.parameters]
    with emulator.counting_traffic() as launches:
        Executable(small, emulator).run(inputs)
    return sum(launch.bank_conflicts for launch in launches)
