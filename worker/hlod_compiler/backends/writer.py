"""Writes the instructions of one LLVM function as text, which is several times faster than building objects."""

import struct
from collections.abc import Callable, Sequence

BITS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 128)} | {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_IN_INTRINSIC_NAMES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


class Operand:
    """A register or a constant. A scalar has no lanes."""

    __slots__ = ("element", "lanes", "name", "type")

    def __init__(self, name: str, element: str, lanes: int = 0) -> None:
        self.name = name
        self.element = element
        self.lanes = lanes
        self.type = type_text(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def bits(self) -> int:
        """Gives the width of one element."""
        return BITS[self.element]

    @property
    def is_float(self) -> bool:
        return self.element[0] != "i"


class _Repacked(Operand):
    """The bits of some `scalars` as a vector, or of a `source` as another type.

    Its instructions are written only once its name is wanted. In a kernel for the tensor cores, most readers only
    take it apart again.
    """

    __slots__ = ("_write", "scalars", "source")

    def __init__(self, element: str, lanes: int, write: Callable[[], str]) -> None:
        self.element, self.lanes, self.type, self._write = element, lanes, type_text(element, lanes), write
        self.scalars: Sequence[Operand] = ()
        self.source: Operand | None = None

    def __getattr__(self, slot: str) -> str:
        if slot != "name":
            raise AttributeError(slot)
        self.name = self._write()
        return self.name


def type_text(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def type_suffix(element: str, lanes: int) -> str:
    """Spells a type as the name of an overloaded intrinsic does."""
    return f"{f'v{lanes}' if lanes else ''}{_IN_INTRINSIC_NAMES.get(element, element)}"


def constant(value: float, element: str, lanes: int = 0) -> Operand:
    """Makes a constant with one value in every lane.

    A float must be exact in its type; LLVM spells every one by the bits of the equal double.
    """
    if element[0] == "i":
        half = 1 << BITS[element] - 1
        text = str((int(value) + half) % (2 * half) - half)
    else:
        text = f"0x{struct.pack('>d', value).hex().upper()}"
    return Operand(f"splat ({element} {text})" if lanes else text, element, lanes)


def like(model: Operand, value: Operand | float) -> Operand:
    return value if isinstance(value, Operand) else constant(value, model.element, model.lanes)


class Writer:
    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: dict[str, str] = {}  # of the functions that it calls, by name
        self.block = "entry"
        self._names = 0

    def text(self) -> str:
        return "\n".join(filter(None, self.lines))

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def register(self, element: str, lanes: int = 0) -> Operand:
        return Operand(self.fresh("%v"), element, lanes)

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str, element: str, lanes: int = 0) -> Operand:
        result = self.register(element, lanes)
        self.lines.append(f"  {result.name} = {instruction}")
        return result

    def begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def branch(self, condition: Operand, then: str, otherwise: str) -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}")

    def enter_loop(self, header: str, initial: Sequence[Operand]) -> tuple[list[Operand], int]:
        """Begins a block with a phi for each value. `close_loop` takes the position that this returns."""
        before = self.block
        self.jump(header)
        self.begin(header)
        position = len(self.lines)
        return [self.assign(f"phi {v.type} [{v.name}, %{before}]", v.element, v.lanes) for v in initial], position

    def close_loop(self, position: int, following: Sequence[Operand]) -> None:
        """Gives the phis the values that come round from the current block."""
        for line, value in enumerate(following, position):
            self.lines[line] += f", [{value.name}, %{self.block}]"

    def binary(self, opcode: str, left: Operand, right: Operand | float) -> Operand:
        return self.assign(f"{opcode} {left}, {like(left, right).name}", left.element, left.lanes)

    def compare(self, predicate: str, left: Operand, right: Operand | float) -> Operand:
        opcode = "fcmp" if left.is_float else "icmp"
        return self.assign(f"{opcode} {predicate} {left}, {like(left, right).name}", "i1", left.lanes)

    def select(self, condition: Operand, chosen: Operand | float, otherwise: Operand) -> Operand:
        text = f"select {condition}, {like(otherwise, chosen)}, {otherwise}"
        return self.assign(text, otherwise.element, otherwise.lanes)

    def cast(self, opcode: str, value: Operand, element: str, lanes: int | None = None) -> Operand:
        lanes = value.lanes if lanes is None else lanes
        target = type_text(element, lanes)
        if opcode == "bitcast" and isinstance(value, _Repacked) and value.source:
            value = value.source
        if target == value.type:
            return value
        if opcode != "bitcast":
            return self.assign(f"{opcode} {value} to {target}", element, lanes)
        result = self._repacked(element, lanes, lambda: self.assign(f"bitcast {value} to {target}", element, lanes))
        result.source = value
        return result

    def resize(self, value: Operand, element: str, extension: str = "zext") -> Operand:
        return self.cast("trunc" if BITS[element] < value.bits else extension, value, element)

    def as_integer(self, value: Operand) -> Operand:
        return self.cast("bitcast", value, f"i{value.bits}")

    def call(self, name: str, arguments: Sequence[Operand], element: str, lanes: int = 0, traits: str = "") -> Operand:
        result = type_text(element, lanes)
        if name not in self.declarations:
            parameters = ", ".join(argument.type for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({parameters}) {traits}".rstrip()
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.assign(text, element, lanes)
        self.do(text)
        return Operand("", element)

    def intrinsic(self, name: str, first: Operand, *rest: Operand | float) -> Operand:
        """Calls an intrinsic whose result has the type of its first argument."""
        full_name = f"llvm.{name}.{type_suffix(first.element, first.lanes)}"
        return self.call(full_name, [first, *(like(first, value) for value in rest)], first.element, first.lanes)

    def extract(self, vector: Operand, lane: int) -> Operand:
        if isinstance(vector, _Repacked) and vector.scalars:
            return vector.scalars[lane]
        return self.assign(f"extractelement {vector}, i32 {lane}", vector.element)

    def gather(self, scalars: Sequence[Operand]) -> Operand:
        def write() -> Operand:
            vector = Operand("poison", scalars[0].element, len(scalars))
            is_splat = len(scalars) > 2 and all(scalar is scalars[0] for scalar in scalars)
            for lane, scalar in enumerate(scalars[:1] if is_splat else scalars):
                vector = self.assign(f"insertelement {vector}, {scalar}, i32 {lane}", vector.element, vector.lanes)
            return self.pick(vector, [0] * len(scalars)) if is_splat else vector

        result = self._repacked(scalars[0].element, len(scalars), write)
        result.scalars = scalars
        return result

    def _repacked(self, element: str, lanes: int, write: Callable[[], Operand]) -> _Repacked:
        """Keeps an empty line here, where `write` will put its instructions if they are wanted."""
        lines, position = self.lines, len(self.lines)
        lines.append("")

        def write_here() -> str:
            current, self.lines = self.lines, []
            name = write().name
            lines[position], self.lines = "\n".join(self.lines), current
            return name

        return _Repacked(element, lanes, write_here)

    def shuffle(self, first: Operand, second: Operand, lanes: Sequence[int]) -> Operand:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.assign(f"shufflevector {first}, {second}, {mask}", first.element, len(lanes))

    def pick(self, vector: Operand, lanes: Sequence[int]) -> Operand:
        if list(lanes) == list(range(vector.lanes)):
            return vector
        return self.shuffle(vector, Operand("poison", vector.element, vector.lanes), lanes)
