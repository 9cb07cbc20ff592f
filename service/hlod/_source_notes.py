"""Adds to a bundle what a compile found in the caller's own text: its warnings, names and source lines."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

SOURCE_NOTES = "source.json"  # in a saved bundle. It is read as the model `SourceNotes`


def with_source_notes(bundle: bytes, executable: Mapping[str, Any]) -> bytes:
    """Returns the bundle with the notes from the JSON of a compile's answer, if that has any."""
    largest = (executable.get("peak") or {}).get("largest", [])
    warnings = executable.get("warnings", [])
    origins = [{field: buffer.get(field) for field in ("line", "instruction", "source")} for buffer in largest]
    names = [parameter.get("name") for parameter in executable["parameters"]]
    if not (warnings or any(names) or any(origin["line"] for origin in origins)):
        return bundle
    notes = {"warnings": warnings, "origins": origins, "names": names}
    with zipfile.ZipFile(file := io.BytesIO(bundle), "a") as archive:
        if SOURCE_NOTES not in archive.namelist():
            entry = zipfile.ZipInfo(SOURCE_NOTES)  # with no date, so that one text gives the same bytes
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, json.dumps(notes, separators=(",", ":"), ensure_ascii=False))
    return file.getvalue()
