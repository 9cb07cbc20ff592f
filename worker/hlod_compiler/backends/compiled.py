"""Defines a compiled kernel, as a bundle and the kernel cache hold it."""

import json
from dataclasses import asdict, dataclass

from hlod_runtime.bundle import KernelInfo


@dataclass(frozen=True)
class CompiledKernel:
    info: KernelInfo
    files: dict[str, bytes]  # by their paths in a bundle

    def to_bytes(self) -> bytes:
        """Serialises the kernel as a line of JSON, and then its files end to end."""
        header = {"info": asdict(self.info), "sizes": {path: len(data) for path, data in self.files.items()}}
        return b"".join([json.dumps(header).encode(), b"\n", *self.files.values()])

    @classmethod
    def from_bytes(cls, data: bytes) -> "CompiledKernel":
        """Reads what `to_bytes` wrote. Raises ValueError if the bytes are damaged."""
        line, _, rest = data.partition(b"\n")
        try:
            header = json.loads(line)
            files, start = {}, 0
            for path, size in header["sizes"].items():
                files[path], start = rest[start : start + size], start + size
            info = KernelInfo(**header["info"])
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"this is not a compiled kernel: {error!r}") from error
        if start != len(rest):
            raise ValueError(f"the kernel {info.name} should have {start} bytes of files, and has {len(rest)}")
        return cls(info, files)
