"""Reads what comes before a module's computations: its name, its attributes and its tables of source lines."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

from hlod_compiler.hlo.attribute_syntax import integers
from hlod_compiler.hlo.graph import Computation, Module
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.partitions import Partitioning
from hlod_compiler.hlo.reader import Reader
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_ir.diagnostics import Fault, require
from hlod_ir.scanner import token

ATTRIBUTE_NAME = token(r",\s*([\w\-]+)\s*=")
_MODULE = token(r"HloModule\s+%?([\w.\-]+):?")
_MLIR = re.compile(r"(#\w+ =|module\b|func(\.func)? )[^\n]*[@{(]")
_FILE_NAME_OR_FORM = re.compile(r"[\w~/.\-]{1,4096}\s*\Z|--\S{1,70}\s+Content-Disposition:")
_TABLE = token(r"(FileNames|FunctionNames|FileLocations|StackFrames)\b")
_ROW = token(r"(\d+)\s+([{\"][^\n]*)")
_FIELD = re.compile(r'\b(\w++)=(?:"([^"]*)"|(\d+))')
_ALIAS = re.compile(r"(\{[\d,\s]*\})\s*:\s*\(\s*(\d{1,9})\s*,\s*(\{[\d,\s]*\})")
_DONOR = re.compile(r"\(\s*(\d{1,9})\s*,\s*(\{[\d,\s]*\})")


@dataclass
class Header:
    name: str | None = None
    signature: tuple[list[Shape], Shape] | None = None
    aliases: str = ""
    donors: str = ""
    partitioning: Partitioning = field(default_factory=Partitioning)
    tables: dict[tuple[str, str], str] = field(default_factory=dict)

    def read(self, reader: Reader) -> None:
        if _MLIR.match(reader.text, reader.position):
            if "lmhlo" in reader.text:
                raise Fault("this is LMHLO, not HLO: send it with the option language=lmhlo")
            raise Fault("this is StableHLO, not HLO: leave out the option `language`, or set it to stablehlo")
        if _FILE_NAME_OR_FORM.match(reader.text, reader.position):
            raise Fault("this is not HLO, which starts with HloModule. Send the text itself: curl --data-binary @FILE")
        if module := reader.match(_MODULE):
            self.name = module[1]
            while attribute := reader.match(ATTRIBUTE_NAME):
                self._attribute(attribute[1], reader)
        while table := reader.match(_TABLE):
            while row := reader.match(_ROW):
                self.tables[table[1], row[1]] = row[2].strip()

    def _attribute(self, name: str, reader: Reader) -> None:
        if name == "entry_computation_layout":
            reader.expect("{")
            parameters = reader.delimited("(", reader.shape, ")")
            reader.expect("->")
            self.signature = parameters, reader.shape()
            reader.expect("}")
            return
        start, value = reader.position, reader.raw_value()
        if name == "input_output_alias":
            self.aliases = value
        elif name == "replica_count":
            require(re.fullmatch(r"[1-9]\d{0,4}", value), "replica_count must be from 1 to 99999")
            self.partitioning.replicas = int(value)
        elif name == "num_partitions" and value != "1":
            require(re.fullmatch(r"[1-9]\d{0,4}", value), "num_partitions must be from 1 to 99999")
            self.partitioning.partitions = int(value)
            self.partitioning.partitions_location = reader.location(None, start)
        elif name == "is_scheduled":
            self.partitioning.is_scheduled = value == "true"
        elif name == "frontend_attributes":
            self.partitioning.read_meshes(value, reader.location(None, start))
        elif name == "buffer_donor":
            self.donors = value

    def source_of(self, metadata: str) -> str | None:
        """Returns the `file:line` in the user's program that an instruction's metadata points to."""
        fields = _fields(metadata)
        if "stack_frame_id" in fields:
            frame = _fields(self.tables.get(("StackFrames", fields["stack_frame_id"]), ""))
            place = _fields(self.tables.get(("FileLocations", frame.get("file_location_id", "")), ""))
            if file := self.tables.get(("FileNames", place.get("file_name_id", ""))):
                return f"{file[1:-1]}:{place.get('line')}"
        return f"{fields['source_file']}:{fields.get('source_line')}" if "source_file" in fields else None

    def module(self, entry: Computation) -> Module:
        written = [parameter.shape for parameter in entry.parameters], entry.root.shape
        parameters, result = self.signature or written
        # A header that an edit left behind says nothing about the new shapes.
        if tuple_of([*parameters, result]).plain != tuple_of([*written[0], written[1]]).plain:
            parameters, result = written
        module = Module(self.name or entry.name, entry, tuple(parameters), result)
        if self.aliases:
            module.aliases = _aliases(self.aliases, tuple_of(parameters), result)
        if self.donors:
            module.aliases |= _donations(self.donors, tuple_of(parameters), result, module.aliases)
        self.partitioning.apply_to(module)
        return module


def _aliases(text: str, parameters: Shape, result: Shape) -> dict[int, int]:
    sources, targets = _arrays(parameters), _arrays(result)
    aliases: dict[int, int] = {}
    donated: set[int] = set()
    for output, number, path in _ALIAS.findall(text):
        try:
            target, target_shape = targets[integers(output)]
            source, source_shape = sources[int(number), *integers(path)]
        except (ValueError, KeyError):
            raise Fault(f"input_output_alias pairs {output} and ({number}, {path}), but one is not an array") from None
        if source in donated or source_shape.nbytes != target_shape.nbytes:
            raise Fault(f"input_output_alias cannot put the result {output} in parameter {number}, {source_shape}")
        donated.add(source)
        if not source_shape.dynamic and not target_shape.dynamic:
            aliases[target] = source
    return aliases


def _donations(text: str, parameters: Shape, result: Shape, aliases: dict[int, int]) -> dict[int, int]:
    """Gives each donated parameter to the first free result of its shape. JAX leaves that to us if there is a mesh."""
    sources, donations, taken = _arrays(parameters), {}, set(aliases.values())
    free: dict[Shape, deque[int]] = defaultdict(deque)
    for target, shape in _arrays(result).values():
        if target not in aliases and not shape.dynamic:
            free[shape].append(target)
    for number, path in _DONOR.findall(text):
        try:
            source, shape = sources[int(number), *integers(path)]
        except (ValueError, KeyError):
            raise Fault(f"buffer_donor names ({number}, {path[:80]}), which is not an array") from None
        if source not in taken and free[shape]:
            donations[free[shape].popleft()] = source
            taken.add(source)
    return donations


def _arrays(shape: Shape) -> dict[tuple[int, ...], tuple[int, Shape]]:
    """Maps the path of each array in nested tuples to its number among the leaves, and its shape."""
    leaves = zip(shape.paths(), shape.leaves(), strict=True)
    return {path: (number, leaf) for number, (path, leaf) in enumerate(leaves) if leaf.is_array}


@memoized
def _fields(text: str) -> dict[str, str]:
    return {name: string or number for name, string, number in _FIELD.findall(text)}
