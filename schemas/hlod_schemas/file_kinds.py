"""Names the files that are often given by mistake for a module or for tensors, from their first bytes."""

import re

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"

_CONVERT = "Load it with the library that wrote it, and save it as safetensors"
_PLACEHOLDERS = {
    rb"version https://git-lfs\.": "a Git LFS pointer, which only stands for the file. `git lfs pull` fetches that",
    rb"/annex/objects/": "a git-annex pointer, which only stands for the file. `git annex get` fetches that",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a download from the wrong address leaves",
}
_ARRAYS = {
    NPY_MAGIC: "a NumPy .npy file. `hlod run --inputs` and `hlod upload` take those",
    rb"(?s)PK\x03\x04.{26}[ -~]*?\.npy": "a NumPy .npz file. `hlod run --inputs` and `hlod upload` take those",
    rb"(?s)PK\x03\x04.{26}[ -~]*?data\.pkl": f"a PyTorch checkpoint. {_CONVERT}",
    rb"\x80[\x02-\x05][^\0]": f"a Python pickle. {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file. {_CONVERT}",
    rb"GGUF": f"a GGUF file. {_CONVERT}",
}
_OTHERS = {
    ZIP_MAGIC: "a zip archive, such as a bundle",
    rb"\x1f\x8b\x08": "gzip data",
    rb"\s*HloModule\s": "a module",
    rb'\s*(\{\s*"|\[[\s\d\[{"-])': "JSON",
    rb"\Z": "empty",
}
_HEAD_BYTES = 512


def mistaken_for_program(data: bytes | memoryview) -> str | None:
    """Says what a file is, if it is plainly neither a module nor a bundle."""
    return _kind(data, _PLACEHOLDERS | _ARRAYS)


def mistaken_for_tensors(data: bytes | memoryview) -> str | None:
    """Says what a file is, if it is plainly not in the safetensors format."""
    if data[4:9] == b"\0\0\0\0{":  # the size of a real header may look like any magic number
        return None
    return _kind(data, _PLACEHOLDERS | _ARRAYS | _OTHERS)


def _kind(data: bytes | memoryview, kinds: dict[bytes, str]) -> str | None:
    head = bytes(data[:_HEAD_BYTES])
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, head)), None)
