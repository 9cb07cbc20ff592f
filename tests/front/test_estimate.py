"""The estimate, as `hlod inspect` and the explorer show it."""

from pathlib import Path

from playwright.sync_api import expect

import hlod
from tests.front.helpers import CONV
from tests.front.test_cli import answer, command
from tests.front.test_explorer import browser, compiled, page, source_of, tab, visit  # noqa: F401 (fixtures)

FORMAT_1 = Path(__file__).parents[1] / "runtime" / "fixtures" / "format-1.hlod"


def test_inspect_has_the_estimate_of_the_whole_and_of_each_step():
    estimate = answer("compile", CONV, "--target", "sm_90", "-o", "a.hlod")["estimate"]
    (section,) = (part for part in command("inspect", "a.hlod").stdout.split("\n\n") if part.startswith("estimate"))
    heading, *rows = (" ".join(line.split()) for line in section.splitlines())
    expected = [estimate | {"name": "all steps", "count": estimate["steps"]}, *estimate["by_step"]]
    assert "not measured" in heading and len(rows) > 1
    assert rows == ["{name} {count} {bytes_moved} {flops} {ms:.4f}".format(**each) for each in expected]
    assert answer("inspect", "a.hlod")["estimate"] == estimate


def test_a_bundle_of_format_1_has_no_estimate():
    assert hlod.load(FORMAT_1).estimate is None
    assert "estimate" not in command("inspect", FORMAT_1).stdout


def test_the_explorer_has_the_estimate_or_says_that_there_is_none(page, service):  # noqa: F811
    executable = service.http.post("/v1/compile?target=sm_90", content=source_of(page)).json()
    estimate, panel = executable["estimate"], page.locator("#estimate")
    tab(page, "Estimate").click()
    expect(page.locator("#estimate-note")).to_have_text(f"an estimated {estimate['ms'] * 1000:.3g} µs on sm_90")
    expect(panel).to_contain_text("not a measurement")
    expect(panel.locator("td:first-child")).to_have_text(["all steps", *(step["name"] for step in estimate["by_step"])])
    expect(page.locator("#kernels")).to_be_hidden()
    panel.get_by_role("button").first.click()
    expect(page.locator("#output .mark")).to_be_in_viewport()

    page.route("**/v1/compile", lambda route: route.fulfill(json=executable | {"estimate": None}))
    page.uncheck("[name=optimize]")
    expect(compiled(page, "attention").locator("#estimate")).to_have_text("This executable has no estimate.")
