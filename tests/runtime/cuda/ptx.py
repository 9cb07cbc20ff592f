"""Runs a straight-line PTX kernel in NumPy, all threads at once. It knows only what the runtime's own kernels use."""

import re

import numpy as np

TYPES = {"u8": np.uint8, "u32": np.uint32, "u64": np.uint64, "b64": np.uint64, "s64": np.int64, "f64": np.float64}
ARITHMETIC = {
    "mov": lambda a: a,
    "cvta.to.global": lambda a: a,
    "add": np.add,
    "mul.rn": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "fma.rn": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(np.float64),
    "div": np.floor_divide,
    "div.rn": np.divide,
    "rem": np.remainder,
    "shl": np.left_shift,
    "max": np.fmax,  # as in PTX, a NaN loses to a number
    "min": np.fmin,
    "setp.ge": np.greater_equal,
    "setp.lt": np.less,
    "setp.eq": np.equal,
    "setp.ne": np.not_equal,
    "setp.eq.and": lambda a, b, c: (a == b) & c,
    "selp": lambda a, b, c: np.where(c, a, b),
}
CONVERSIONS = {
    "cvt.u64.u32": lambda a: a.astype(np.uint64),
    "cvt.rni.f64.f64": np.rint,
    "cvt.rni.s64.f64": lambda a: np.rint(a).astype(np.int64),
}


def entry(text, name):
    return re.search(rf"\.entry {name}\(.*?^}}", text, re.DOTALL | re.MULTILINE)[0]


def parameters(text):
    return re.findall(r"\.param \.u64 (\w+)", text)


@np.errstate(all="ignore")
def run(text, blocks, threads, arguments, memory, built_ins):
    """`memory(address, dtype, count)` gives an array over the device's memory."""
    block, thread = np.divmod(np.arange(blocks * threads, dtype=np.uint32), np.uint32(threads))
    values = {"%ctaid.x": block, "%tid.x": thread, "%ntid.x": np.full_like(block, threads)}
    values |= {
        name: np.full(block.size, each, np.uint64) for name, each in zip(parameters(text), arguments, strict=True)
    }

    def read(operand, type):
        if operand in values:
            return values[operand] if values[operand].dtype == bool else values[operand].view(TYPES[type])
        return np.array((float if type == "f64" else int)(operand), TYPES[type])

    for statement in re.sub(r"//.*", "", text).partition("{")[2].rpartition("ret;")[0].split(";")[:-1]:
        op, target, *sources = re.findall(r"[^\s,()\[\]]+", statement)
        name, _, type = op.rpartition(".")
        if op.startswith("@") and target == "ret":
            values = {register: each[~values[op[1:]]] for register, each in values.items()}
        elif name in ("st", "st.global"):
            for address, value in zip(values[target].tolist(), read(*sources, type), strict=True):
                memory(address, type, 1)[0] = value
        elif name in ("ld", "ld.global", "ld.volatile"):
            loaded = np.array([memory(address, type, 1)[0] for address in values[sources[0]].tolist()])
            values[target] = loaded.astype(np.uint32) if type == "u8" else loaded
        elif name == "ld.param":
            values[target] = values[sources[0]].astype(TYPES[type])
        elif op == "call.uni":
            built_ins[target](*(values[source].item() for source in sources))
        elif op == "mad.wide.u32":
            a, b, c = map(read, sources, (type, type, "u64"))
            values[target] = a.astype(np.uint64) * b + c
        elif op in CONVERSIONS:
            values[target] = CONVERSIONS[op](read(*sources, type))
        elif op != ".reg":
            values[target] = ARITHMETIC[name](*(read(source, type) for source in sources))
