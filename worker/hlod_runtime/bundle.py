"""The bundle: a zip of a manifest, the tfrt_gpu program, kernels and constants. docs/bundle.md has the format."""

import hashlib
import io
import itertools
import json
import math
import re
import zipfile
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hlod_runtime.dtypes import DTYPES

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
PROGRAM = "program.mlir"
CONSTANTS = "constants.bin"

_SHAPE = re.compile(r"(\w+)\[([\d,<=]*)\](?:\{([\d,]*)\})?")


class BadBundle(Exception):
    """The bytes are not a bundle that this release can open."""


@dataclass(frozen=True)
class Sharding:
    """How an array is cut into equal tiles, and which devices hold them."""

    tiles: tuple[int, ...]  # how many there are along each dimension
    groups: tuple[tuple[int, ...], ...]  # for each copy of the array, the device of each tile, in row-major order

    @property
    def devices(self) -> int:
        return len(self.groups) * math.prod(self.tiles)

    def shard_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size // count for size, count in zip(whole, self.tiles, strict=True))

    def whole_shape(self, shard: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(shard, self.tiles, strict=True))

    def starts(self, shard: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Returns where in the whole array each device's shard starts."""
        along = ([size * tile for tile in range(count)] for size, count in zip(shard, self.tiles, strict=True))
        corners = list(itertools.product(*along))
        by_device = {device: corner for group in self.groups for device, corner in zip(group, corners, strict=True)}
        return [by_device[device] for device in range(self.devices)]


@dataclass(frozen=True)
class TensorSpec:
    """A parameter, a result or a feed, as it lies in its buffer.

    With dynamic dimensions, `shape` holds their bounds. The data lies padded to the bounds, and the real size of
    every dimension follows it as an i32, from `sizes_offset` on.
    """

    dtype: str
    shape: tuple[int, ...]
    layout: tuple[int, ...]  # the dimensions from minor to major
    dynamic: tuple[int, ...] = ()
    sharding: Sharding | None = None  # with one, the buffer holds a shard of the array that callers see

    @classmethod
    def parse(cls, text: str) -> "TensorSpec":
        """Reads a shape as HLO spells it, such as `f32[2,<=3]{0,1}`."""
        found = _SHAPE.fullmatch(text)
        if not found or found[1] not in DTYPES:
            raise BadBundle(f"{text!r} is not an array's shape")
        sizes = found[2].split(",") if found[2] else []
        layout = map(int, found[3].split(",")) if found[3] else reversed(range(len(sizes)))
        dynamic = (dimension for dimension, size in enumerate(sizes) if size.startswith("<="))
        return cls(found[1], tuple(int(size.removeprefix("<=")) for size in sizes), tuple(layout), tuple(dynamic))

    @property
    def whole(self) -> "TensorSpec":
        return replace(self, shape=self.sharding.whole_shape(self.shape), sharding=None) if self.sharding else self

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def sizes_offset(self) -> int:
        return -(-self.data_bytes // 4) * 4

    @property
    def nbytes(self) -> int:
        return self.sizes_offset + 4 * len(self.shape) if self.dynamic else self.data_bytes


@dataclass(frozen=True)
class Argument:
    """A buffer that the entry function takes. With neither a parameter nor a result in it, it is scratch."""

    nbytes: int
    parameter: int | None = None
    result: int | None = None


@dataclass(frozen=True)
class KernelInfo:
    name: str
    registers: int = 0
    shared_bytes: int = 0
    spill_bytes: int = 0


@dataclass(frozen=True)
class PeakBuffer:
    nbytes: int
    shape: str  # as HLO writes it
    op: str  # the op, or the library call, that writes it
    path: tuple[int, ...]  # to that op in the module; empty for one that the compiler added


@dataclass(frozen=True)
class Peak:
    """The temporaries that are live at the moment when they take the most memory."""

    nbytes: int
    count: int
    largest: tuple[PeakBuffer, ...]


@dataclass(frozen=True)
class Manifest:
    key: dict[str, str]  # the named parts that the id is a hash of
    name: str
    target: str
    entry: str
    arguments: tuple[Argument, ...]
    parameters: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    kernels: tuple[KernelInfo, ...] = ()
    launches: int = 0
    library_calls: int = 0
    temp_bytes: int = 0
    convolutions: tuple[dict[str, Any], ...] = ()
    replicas: int | None = None  # None where the module does not say
    plan_device: str | None = None  # the one device on which the plans written into the program hold
    host_features: tuple[str, ...] = ()  # what a CPU must have to run the objects of a `host` bundle
    peak: Peak | None = None
    problems: tuple[dict[str, Any], ...] = ()  # all that a plan can be tuned for, the convolutions among them
    estimate: dict[str, Any] | None = None  # as the API spells it
    needs_zeroing: bool = False  # whether the program may read bytes of its buffers that it has not written

    @property
    def id(self) -> str:
        return executable_id(self.key)

    @property
    def devices(self) -> int:
        return self.replicas or 1

    @property
    def is_sharded(self) -> bool:
        """Says whether callers give and get whole arrays, of which each device has its shards."""
        return any(spec.sharding for spec in (*self.parameters, *self.results))

    def for_callers(self) -> dict[str, Any]:
        """Returns the fields as the API shows them, with the shapes of whole arrays."""
        parameters, results = (tuple(spec.whole for spec in specs) for specs in (self.parameters, self.results))
        return _fields_of(replace(self, parameters=parameters, results=results)) | {"devices": self.devices}


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    program: str
    files: dict[str, bytes] = field(default_factory=dict)  # kernels and constants, by their paths

    def to_bytes(self) -> bytes:
        """Returns the bundle's file. It has no dates and no compression, so equal bundles give equal bytes anywhere."""
        manifest = {"format_version": FORMAT_VERSION, "id": self.manifest.id, **_fields_of(self.manifest)}
        for spec in () if self.manifest.is_sharded else (*manifest["parameters"], *manifest["results"]):
            del spec["sharding"]
        if not self.manifest.needs_zeroing:
            del manifest["needs_zeroing"]
        entries = {
            MANIFEST: json.dumps(manifest, sort_keys=True, default=vars).encode(),
            PROGRAM: self.program.encode(),
        }
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as bundle:
            for path, data in [*entries.items(), *sorted(self.files.items())]:
                entry = zipfile.ZipInfo(path)
                entry.external_attr = 0o644 << 16
                bundle.writestr(entry, data)
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Bundle":
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as bundle:
                files = {path: bundle.read(path) for path in bundle.namelist()}
            return cls(_read_manifest(json.loads(files.pop(MANIFEST))), files.pop(PROGRAM).decode(), files)
        except (BadBundle, MemoryError):
            raise
        except Exception as error:  # zipfile alone has half a dozen ways to say so
            raise BadBundle(f"this is not an hlod bundle, or it is damaged: {error}") from error


def executable_id(key: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _fields_of(manifest: Manifest) -> dict[str, Any]:
    """Does the work of `asdict` without its slow deep copies. A spec's sharding stays an object."""
    fields = vars(manifest).copy()
    for name in ("arguments", "parameters", "results", "kernels"):
        fields[name] = tuple(vars(each).copy() for each in fields[name])
    return fields | {"peak": manifest.peak and asdict(manifest.peak)}


def _read_spec(spec: dict[str, Any]) -> TensorSpec:
    tiled = spec.get("sharding")
    sharding = Sharding(tuple(tiled["tiles"]), tuple(map(tuple, tiled["groups"]))) if tiled else None
    return TensorSpec(spec["dtype"], tuple(spec["shape"]), tuple(spec["layout"]), tuple(spec["dynamic"]), sharding)


def _read_manifest(fields: dict[str, Any]) -> Manifest:
    if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise BadBundle(f"the bundle has format version {version}, and this release opens 1 to {FORMAT_VERSION}")
    known = {name: value for name, value in fields.items() if name in Manifest.__dataclass_fields__}
    if version == 1:  # its compiler added no fills to hand-written LMHLO
        known["needs_zeroing"] = known["key"].get("language") == "lmhlo"
    if peak := known.get("peak"):
        largest = (PeakBuffer(**buffer | {"path": tuple(buffer["path"])}) for buffer in peak["largest"])
        known["peak"] = Peak(peak["nbytes"], peak["count"], tuple(largest))
    for name in ("parameters", "results"):
        known[name] = [_read_spec(spec) for spec in known[name]]
    known["arguments"] = [Argument(**argument) for argument in known["arguments"]]
    known["kernels"] = [KernelInfo(**kernel) for kernel in known["kernels"]]
    return Manifest(**{name: tuple(value) if isinstance(value, list) else value for name, value in known.items()})  # type: ignore[arg-type]
