"""The benchmarks' own logic. Their figures are not tested: they are times."""

from xml.etree import ElementTree

import pytest

from benchmarks import chart, compile_time, gpu_check, growth, page, report
from benchmarks.compiling import profile, timed_compile
from benchmarks.figures import Section, at_least, at_most


def test_a_partial_run_rewrites_only_its_own_parts(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("".join(f"{name}\n<!-- {name} -->\n<!-- /{name} -->\n" for name in ("summary", "one", "two")))
    first = {"one": Section([at_least("speed", 2, 1.5)], "old"), "two": Section([at_most("size", 1, 0.5)], "kept")}
    page.rewrite(first, path)
    assert "| speed | at least 2x | 1.50x    | **short** |" in path.read_text()
    page.rewrite({"one": Section([at_least("speed", 2, 3)], "new", {"chart.svg": "picture"})}, path)
    text = path.read_text()
    assert "| speed | at least 2x | 3.00x    | met |\n| size  | at most 1x  | 0.50x    | met |" in text
    assert ("old" in text, "new" in text, "kept" in text) == (False, True, True)
    assert (tmp_path / "chart.svg").read_text() == "picture"


def test_the_page_has_a_place_for_every_measurement(tmp_path):
    copy = tmp_path / "page.md"
    copy.write_text(page.PAGE.read_text())
    page.rewrite({name: Section([], "here") for name in (*report.MEASUREMENTS, "machine", "gpu")}, copy)
    with pytest.raises(ValueError, match="no block"):
        page.rewrite({"other": Section([], "")}, copy)


def test_equal_ratios_are_equal_gaps_in_the_chart():
    svg = ElementTree.fromstring(chart.paired_dots([("a<b", 0.1, 1.0), ("c", 1.0, 10.0)]))
    *_, first, second, third, fourth = (int(dot.get("cx")) for dot in svg.findall("{*}circle"))
    assert first - second == pytest.approx(third - fourth, abs=1)  # positions are whole pixels
    assert first > second


def test_an_edit_changes_one_constant():
    text = "a = f32[] constant(0.5)\nb = f32[1] constant({1e-05})\nc = f32[] constant(1e-05)"
    assert compile_time.edit(text) == text.replace("{1e-05}", "{3e-05}")


def test_the_growing_program_grows():
    small, large = (timed_compile(growth.program(size)).bundle.manifest for size in (26, 260))
    assert (small.library_calls, large.library_calls) == (2, 20)


def test_gpu_check_fails_without_the_gpu(capsys):
    assert gpu_check.main(["--device", "cuda:9999"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_gpu_check_stops_at_once_without_ptxas(capsys, monkeypatch):
    monkeypatch.setattr("hlod_compiler.backends.toolkit._PACKAGE", "no-such-toolkit")
    gpu_check.backends.versions.cache_clear()
    assert gpu_check.main(["corpus", "--device", "emulator"]) == 1
    assert "no-such-toolkit" in capsys.readouterr().err


def test_a_profile_gives_each_groups_mean_shares():
    shares = [{"LLVM": 0.25, "ptxas": 0.75}, {"LLVM": 0.75, "ptxas": 0.25}]
    *_, both, first = profile({"both": shares, "first": shares[:1]}).replace(" ", "").splitlines()
    assert (both, first) == ("|both|50|50|", "|first|25|75|")
