import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(params=os.environ.get("HLOD_TEST_DEVICE", "host emulator").split())
def device(request):
    """The name of each device to test on. `make gpu-check` asks for a GPU."""
    return request.param


@pytest.fixture(scope="module")
def attention_of_any_size():
    """Makes the host fuse attention that is small enough to test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hlod_compiler.passes.attention._FEWEST_SCORES_ON_THE_HOST", 1)
        yield
