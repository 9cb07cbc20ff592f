import re
from pathlib import Path

import pytest

from tests.support import lower

ROOT = Path(__file__).parents[2]


def assert_is_excerpt(excerpt, path, stage):
    printed = " ".join(lower((ROOT / path).read_text(), stage).split())
    position = 0
    for piece in " ".join(excerpt.split()).split("..."):
        position = printed.find(piece.strip(), position)
        assert position >= 0, piece


@pytest.mark.parametrize("stage", ["hlo", "lmhlo", "gpu", "llvm", "ptx", "tfrt_gpu"])
def test_the_excerpt_is_what_the_stage_prints(stage):
    excerpt = re.search(rf"```{stage}\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    assert_is_excerpt(excerpt, "examples/gated.hlo", stage)


@pytest.mark.parametrize("page", ["attention", "products", "sorting"])
def test_a_kernel_pages_example_is_what_its_command_prints(page):
    command = r"```console\n\$ hlod lower (\S+) --target sm_90 --stage (\w+)\n(.*?)```"
    path, stage, excerpt = re.search(command, (ROOT / f"docs/{page}.md").read_text(), re.DOTALL).groups()
    assert_is_excerpt(excerpt, path, stage)
