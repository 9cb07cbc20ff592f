"""How fast compiled programs run, beside XLA's on the same device."""

from collections.abc import Mapping, Sequence

from benchmarks import corpus, peer
from benchmarks.compiling import timed_compile
from benchmarks.corpus import Program
from benchmarks.figures import Figure, Section, at_least, at_most, mean_ratio, table
from hlod_runtime import Device, Executable, open_device

REPEAT = 9
COPY_BYTES = 1 << 28

BANDWIDTH = Figure("On a GPU: bandwidth of the memory-bound kernels, over a copy's", "at least 85%")
KERNEL_TIME = Figure("On a GPU: run time of those kernels, over XLA:GPU's", "at most 1x")
NETWORK_TIME = Figure("On a GPU: run time of the networks, over XLA:GPU's", "at most 0.7x")
WORST_TIME = Figure("On a GPU: run time of the worst program, over XLA:GPU's", "at most 1.2x")
ATTENTION_TIME = Figure("On a GPU: XLA:GPU's time for `attention_long`, over ours", "at least 8x")
TOKEN_TIME = Figure("On a GPU: a token of `llama_1b_decode`", "at most 1.25 ms")
ON_A_GPU = (BANDWIDTH, KERNEL_TIME, NETWORK_TIME, WORST_TIME, ATTENTION_TIME, TOKEN_TIME)

Timed = tuple[
    Program, Mapping[str, float]
]  # with ms, estimated_ms, first_run_s and bytes, and perhaps xla_ms and difference


def on_the_host() -> Section:
    models, device = corpus.models(), open_device("host")
    ours = [run_ms(model, device) for model in models]
    theirs = peer.run_ms(models, "cpu", REPEAT)
    figure = at_most("Run time on the host, over XLA:CPU's", 2, mean_ratio(zip(ours, theirs, strict=True)))
    lines = [(model.name, mine, other, mine / other) for model, mine, other in zip(models, ours, theirs, strict=True)]
    return Section([figure], table(["Program", "ms", "XLA", "Ratio"], lines))


def on_a_gpu(timed: Sequence[Timed], copy_ms: float) -> Section:
    """A kernel's bandwidth counts only the bytes that it must move: each parameter and each result, once."""
    kernels = [(program, found) for program, found in timed if program.name in corpus.MEMORY_BOUND]
    networks = [(program, found) for program, found in timed if program.case["group"] == "networks"]
    others = [(program, found) for program, found in timed if program.case["group"] != "networks"]
    figures, parts = [BANDWIDTH, _at_worst(KERNEL_TIME, 1, kernels), *_goals_of_whole_programs(timed, networks)], []
    if rates := {program.name: found["bytes"] / found["ms"] for program, found in kernels}:
        lines = [(name, rate / 1e6, 100 * rate * copy_ms / (2 * COPY_BYTES)) for name, rate in rates.items()]
        name, _, share = min(lines, key=lambda line: line[2])
        figures[0] = BANDWIDTH._replace(measured=f"{share:.0f}% at worst ({name})", met=share >= 85)
        parts.append(table(["Kernel", "GB/s", "% of a copy's"], lines))
    parts += [_race_table(kind, group) for kind, group in (("Network", networks), ("Program", others)) if group]
    return Section(figures, "\n\n".join(parts))


def copy_ms(device: Device) -> float:
    with device.in_use():
        copy = device.copy(device.allocate(COPY_BYTES), device.allocate(COPY_BYTES))
        return min(device.time_ms(copy) for _ in range(REPEAT))


def run_ms(program: Program, device: Device) -> float:
    executable, inputs = Executable(timed_compile(program.text, device.target).bundle, device), program.tensors()
    executable.run(inputs)  # binds it, and tunes its convolutions
    return executable.run(inputs, repeat=REPEAT).execute_ms


def _goals_of_whole_programs(timed: Sequence[Timed], networks: Sequence[Timed]) -> list[Figure]:
    by_name = {program.name: found for program, found in timed}
    pairs = [(found["ms"], found["xla_ms"]) for _, found in networks if "xla_ms" in found]
    attention, token = by_name.get("attention_long", {}), by_name.get("llama_1b_decode")
    speedup = attention["xla_ms"] / attention["ms"] if "xla_ms" in attention else None
    return [
        at_most(NETWORK_TIME.what, 0.7, mean_ratio(pairs)) if pairs else NETWORK_TIME,
        _at_worst(WORST_TIME, 1.2, timed),
        at_least(ATTENTION_TIME.what, 8, speedup) if speedup else ATTENTION_TIME,
        TOKEN_TIME._replace(measured=f"{token['ms']:.2f} ms", met=token["ms"] <= 1.25) if token else TOKEN_TIME,
    ]


def _at_worst(figure: Figure, goal: float, timed: Sequence[Timed]) -> Figure:
    ratios = [(found["ms"] / found["xla_ms"], program.name) for program, found in timed if "xla_ms" in found]
    return at_most(figure.what, goal, max(ratios)[0], f" at worst ({max(ratios)[1]})") if ratios else figure


def _race_table(kind: str, timed: Sequence[Timed]) -> str:
    lines: list[tuple[object, ...]] = []
    for program, found in timed:
        theirs = found.get("xla_ms")
        beside = (theirs, found["ms"] / theirs, f"{found['difference']:.0e}") if theirs else ("", "", "")
        lines.append((program.name, found["ms"], found["estimated_ms"], *beside, found["first_run_s"]))
    if pairs := [(found["ms"], found["xla_ms"]) for _, found in timed if "xla_ms" in found]:
        lines.append(("geometric mean", "", "", "", mean_ratio(pairs), "", ""))
    return table([kind, "ms", "Estimate", "XLA", "Ratio", "Difference", "First run, s"], lines)
