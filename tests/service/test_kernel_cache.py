"""Releases that share a store share its kernels, and neither gets code that it would not have written itself."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

import hlod_compiler as compiler
from hlod_compiler import backends, kernel_code, versions
from hlod_store import Store
from hlod_worker import compiling
from tests.service.programs import scale


@pytest.mark.parametrize("form", ["embedded", "cluster", "s3"])
def test_two_releases_take_turns_with_one_entry(settings_for, form, monkeypatch):
    llvm_ir, add = backends.llvm_ir, backends.CodeGenerator.add

    def build(release, comment=""):
        """Returns the kernels' files, the steps that making them took, and the size of the store."""
        steps = []
        monkeypatch.setattr(kernel_code, "compiler_version", lambda: release)
        monkeypatch.setattr(backends, "llvm_ir", lambda *given: steps.append("write") or llvm_ir(*given) + comment)
        monkeypatch.setattr(backends.CodeGenerator, "add", lambda *given: steps.append("compile") or add(*given))
        with closing(Store(settings)) as store:
            cache = compiling._KernelCache(store.artifacts, defaultdict(float))
            files = compiler.build(compiler.prepare(scale(3), compiler.Options("sm_90")), cache).bundle.files
            return files, steps, store.artifacts.total_bytes()

    settings = settings_for(form)
    files, steps, stored = build("one")
    assert steps == ["write", "compile"]
    assert build("two") == (files, ["write"], stored)
    assert build("two") == (files, [], stored)
    changed, steps, more = build("six", comment := "\n; changed")
    assert (changed != files, steps, more) == (True, ["write", "compile"], stored + len(comment))
    assert build("six", comment) == (changed, [], more)
    assert build("one") == (files, ["write", "compile"], stored)


def test_an_upgrade_in_place_does_not_change_the_keys_of_a_running_worker(monkeypatch):
    before = versions.backend_fingerprint("sm_90"), versions.compiler_version()
    versions._source_digest.cache_clear()
    compiler.warm_up()
    with monkeypatch.context() as upgrade:
        upgrade.setattr(Path, "read_bytes", lambda _: b"the next release")
        after = versions.backend_fingerprint("sm_90"), versions.compiler_version()
    versions._source_digest.cache_clear()
    assert after == before
