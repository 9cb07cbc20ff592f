"""The bundle's format. The fixtures were compiled from the module beside them: never compile them again."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from hlod_runtime import BadBundle, Bundle, Executable, open_device
from hlod_runtime.bundle import TensorSpec
from tests.runtime.programs import DEVICE_NAME

FORMAT_1 = (Path(__file__).parent / "fixtures" / "format-1.hlod").read_bytes()
FORMAT_2 = (Path(__file__).parent / "fixtures" / "format-2.hlod").read_bytes()


def with_manifest(**changes):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(FORMAT_1)) as old, zipfile.ZipFile(changed, "w") as new:
        for path in old.namelist():
            data = old.read(path)
            new.writestr(path, json.dumps(json.loads(data) | changes) if path == "manifest.json" else data)
    return changed.getvalue()


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_a_stored_bundle_still_runs(stored):
    image, filter = np.float32([[1, 2, 4, 8], [3, -1, 0, 5]]), np.float32([2, -3])
    device = open_device("emulator" if DEVICE_NAME == "host" else DEVICE_NAME)
    result = Executable(Bundle.from_bytes(stored), device).run([image.reshape(1, 2, 4, 1), filter.reshape(1, 2, 1, 1)])
    mixer = np.linalg.matrix_power([[0, 1, 0], [0, 0, 2], [-1, 0, 1]], 3)
    np.testing.assert_allclose(result.outputs[0], -(2 * image[:, :3] - 3 * image[:, 1:]) @ mixer, atol=1e-3)


def test_a_bundle_is_written_as_it_was_read_whatever_the_order_of_its_files():
    bundle = Bundle.from_bytes(FORMAT_2)
    assert Bundle(bundle.manifest, bundle.program, dict(reversed(bundle.files.items()))).to_bytes() == FORMAT_2


def test_another_format_is_refused_by_name():
    with pytest.raises(BadBundle, match="has format version 3, and this release opens 1 to 2"):
        Bundle.from_bytes(with_manifest(format_version=3, something_new=True))


@pytest.mark.parametrize("data", [b"", b"HloModule m", FORMAT_1[:-30], with_manifest(parameters=[{}])], ids=range(4))
def test_what_is_not_a_bundle_is_refused(data):
    with pytest.raises(BadBundle, match="not an hlod bundle, or it is damaged"):
        Bundle.from_bytes(data)


def test_damage_to_any_byte_is_refused_or_changes_nothing():
    sound = Bundle.from_bytes(FORMAT_1)
    for position in [*range(60), *range(60, len(FORMAT_1), 97), *range(len(FORMAT_1) - 800, len(FORMAT_1))]:
        for flipped in (0x01, 0x08, 0xFF):
            damaged = bytearray(FORMAT_1)
            damaged[position] ^= flipped
            try:
                opened = Bundle.from_bytes(bytes(damaged))
            except BadBundle:
                continue
            assert (opened.manifest, opened.program) == (sound.manifest, sound.program)
            assert opened.files.items() <= sound.files.items()  # a file that is lost is missed when it is loaded


def test_a_dynamic_tensors_sizes_follow_its_data():
    spec = TensorSpec.parse("s8[3,<=5]{0,1}")
    assert (spec.shape, spec.layout, spec.dynamic, spec.sizes_offset, spec.nbytes) == ((3, 5), (0, 1), (1,), 16, 24)
