"""The explorer page, in Chromium."""

import gzip
import itertools
import re
import subprocess
from pathlib import Path

import jax
import pytest
from playwright.sync_api import expect, sync_playwright

import hlod
from tests.front.helpers import FAULTY, SOFTMAX, TWO_PRODUCTS, doubling, module, tool
from tests.service import programs
from tests.service.processes import PATIENCE

pytestmark = pytest.mark.slow

STAGES = {
    "HLO": "HloModule",
    "LMHLO": "lmhlo.fusion",
    "GPU": "gpu.launch_func",
    "LLVM": "define ptx_kernel",
    "PTX": ".visible .entry",
    "TFRT": "tfrt_gpu.function.launch",
}
FAILED_CALL = re.compile("status of 4|ERR_INTERNET_DISCONNECTED")
# An editor keeps only the lines in sight in the page, so its whole text is read from its state.
STATE = """async (id) => {
  const { EditorView } = await import("/explorer/vendor/codemirror.js");
  const { doc, selection } = EditorView.findFromDOM(document.getElementById(id)).state;
  return { text: doc.toString(), caret: selection.main.head };
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = tool("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens pages. At the end none may have thrown, broken its content policy or asked another site for anything."""
    context = browser.new_context(
        viewport={"width": 1440, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(PATIENCE * 1000)
    complaints = []

    def open_page(url):
        page, origin = context.new_page(), re.match("http://[^/]+", url)[0]
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: FAILED_CALL.search(message.text) or complaints.append(message.text))
        page.on("request", lambda request: request.url.startswith((origin, "blob:")) or complaints.append(request.url))
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert not complaints


@pytest.fixture
def page(visit, service):
    return compiled(visit(service.url), "attention")


def compiled(page, name):
    expect(page.locator("#verdict")).to_contain_text(f"{name} ·")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    return page


def tab(page, name):
    return page.get_by_role("tab", name=name, exact=True)


def source_of(page):
    return page.evaluate(STATE, "editor")["text"]


def after_caret(page):
    state = page.evaluate(STATE, "editor")
    return state["text"][state["caret"] :]


def stage_text(page):
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    return page.evaluate(STATE, "output")["text"]


def write(page, text):
    """Replaces the module, as pasting over it does."""
    page.press("#source", "Control+a")
    page.keyboard.insert_text(text)


def open_file(page, name, text):
    Path(name).write_text(text)
    page.set_input_files("#file", Path(name).resolve())


def test_every_stage_is_shown_and_coloured(page):
    for name, text in STAGES.items():
        tab(page, name).click()
        assert text in stage_text(page)
        expect(page.locator("#output .t-op").first).to_be_attached()


def test_stablehlo_and_a_binary_export_with_a_symbolic_size(page, visit):
    page.select_option("#example", "stablehlo")
    expect(compiled(page, "dense").locator("#output")).to_contain_text("HloModule dense")
    expect(page.locator("[name=sizes]")).to_be_hidden()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "float32")
    Path("tanh.export").write_bytes(jax.export.export(jax.jit(jax.numpy.tanh))(shape).serialize())
    page.set_input_files("#file", "tanh.export")
    expect(page.locator("#faults")).to_contain_text("give a value for b")
    page.fill("[name=sizes]", "b=5")
    page.press("[name=sizes]", "Enter")
    compiled(page, "tanh").click("#run")
    expect(page.locator("#results")).to_contain_text("Emulated on the CPU")
    expect(compiled(visit(page.url), "tanh").locator("#output")).to_contain_text("f32[5,3]")
    page.fill("[name=sizes]", "")
    write(page, doubling("f32[4]", "typed"))
    compiled(page, "typed")


def test_the_colours_leave_the_text_as_it_is(page, service):
    tab(page, "PTX").click()
    expected = service.http.post("/v1/lower?stage=ptx&target=sm_90", content=source_of(page)).text
    assert stage_text(page) == expected.rstrip()
    assert page.locator("#output .cm-line").all_text_contents()[:20] == expected.splitlines()[:20]


@pytest.mark.parametrize("example", ["attention", "layer_norm", "convolution", "loop"])
def test_each_example_runs_and_its_buffers_never_overlap(page, example):
    page.select_option("#example", example)
    compiled(page, example).click("#run")
    expect(page.locator("#results")).to_contain_text("Emulated on the CPU")
    rows = page.locator("#kernels tbody tr")
    assert page.locator("#kernels .bar").count() == rows.count() > 0
    page.uncheck("[name=optimize]")
    boxes = (
        compiled(page, example)
        .locator(".buffer")
        .evaluate_all(
            "all => all.map(box => ['x', 'width', 'y', 'height'].map(name => +box.style.getPropertyValue('--' + name)))"
        )
    )
    assert len(boxes) > 1
    for a, b in itertools.combinations(boxes, 2):
        shared = [min(a[n] + a[n + 1], b[n] + b[n + 1]) - max(a[n], b[n]) for n in (0, 2)]
        assert min(shared) < 1e-9


def test_a_buffer_lives_from_its_writer_to_its_last_reader(page):
    page.uncheck("[name=optimize]")
    lines = ["x = f32[64] parameter(0)", "a = f32[64] sine(x)", "b = f32[64] cosine(a)", "c = f32[64] add(a, b)"]
    write(page, module(*lines, "ROOT d = s8[64] convert(c)", name="chain"))
    titles = compiled(page, "chain").locator(".buffer").evaluate_all("all => all.map(box => box.title)")
    spans = sorted((title.partition(":")[0], *re.findall(r"op (\d+)", title)) for title in titles)
    assert [span[:2] for span in spans] == [("f32[64]", "1"), ("f32[64]", "2"), ("i8[64]", "4")]
    assert sorted(span[2] for span in spans) == ["3", "4", "4"]  # the sum takes the place of one of its operands


def test_the_kernel_table_has_the_executables_figures_and_leads_to_the_code(page, service):
    kernel = service.http.post("/v1/compile?target=sm_90", content=source_of(page)).json()["kernels"][-1]
    row = page.get_by_role("row").filter(has_text=kernel["name"])
    expect(row.get_by_role("cell").nth(1)).to_have_text(str(kernel["registers"]))
    row.get_by_role("button").click()
    expect(page.locator("#output .mark")).to_be_in_viewport()
    expect(page.locator("#output").get_by_text(".entry", exact=True).last).to_be_in_viewport()


def test_faults_are_marked_on_their_lines_until_mended(page):
    write(page, FAULTY)
    expect(page.locator("#verdict")).to_have_text("2 errors")
    mark, word = (
        page.locator("#editor .mark").first.bounding_box(),
        page.get_by_text("negate", exact=True).bounding_box(),
    )
    assert mark["y"] <= word["y"] + word["height"] / 2 <= mark["y"] + mark["height"]
    expect(page.locator("#run")).to_be_disabled()
    page.locator("#faults button").first.click()
    assert after_caret(page).startswith("y = ")
    write(page, doubling("f32[4]", name="mended"))
    expect(compiled(page, "mended").locator(".mark, #faults li")).to_have_count(0)


def test_text_from_a_module_or_a_plan_is_never_markup(page, service):
    markup = "<img src=x onerror=alert(1)>"
    write(page, module(f'ROOT c = f32[] custom-call(), custom_call_target="{markup}"'))
    expect(page.locator("#faults")).to_contain_text(markup)
    expect(page.locator("#source")).to_contain_text(markup)

    page.select_option("#example", "convolution")
    compiled(page, "convolution").click("#run")
    expect(page.locator("#results .tensor")).to_be_visible()
    client = hlod.Client(service.url)
    for plan in client.plans():
        if plan.device.startswith("card"):
            service.http.delete(f"/v1/plans/{plan.key}")
        elif plan.problem.x.dims[0] == 4:
            client.import_plans([plan.model_dump() | {"device": markup}])
    tab(page, "Plans").click()
    expect(page.locator("#plans")).to_contain_text(markup)
    expect(page.locator("#plans")).to_contain_text("forward + bias + relu")
    assert page.locator("main img").count() == 0


def test_the_plans_tab_tells_apart_plans_of_every_kind(page, service):
    makers = programs.plan, programs.gemm_plan, programs.kernel_plan, programs.attention_plan
    first = [make("Difference engine") for make in makers]
    changes = [
        [{"padding": [1, 1]}, {"x": first[0]["problem"]["x"] | {"strides": [100, 1, 20, 4]}}],
        [{"trans_a": "T"}, {"ld": [16, 2, 8]}, {"addend": True}],
        [{"digest": "6" * 64}, {"target": "sm_80"}],
        [{"causal": False}, {"window": 16}, {"bias": first[3]["problem"]["q"]}],
    ]
    plans = [
        each | {"problem": each["problem"] | change}
        for each, some in zip(first, changes, strict=True)
        for change in [{}, *some]
    ]
    client = hlod.Client(service.url)
    for plan in client.plans(device="card"):  # another test's, which would fill the first page
        service.http.delete(f"/v1/plans/{plan.key}")
    client.import_plans(plans)
    tab(page, "Plans").click()
    rows = page.locator("#plans tbody tr", has_text="Difference engine")
    expect(rows).to_have_count(len(plans))
    without_keys = {text.rsplit(maxsplit=1)[0] for text in rows.all_inner_texts()}
    assert len(without_keys) == len(plans)
    for text in ("NHWC OIHW NCHW", "bf16[8,2] × bf16[2,4] → f32[8,4]", "threads=128 lanes=4", "cuDNN"):  # noqa: RUF001
        expect(page.locator("#plans")).to_contain_text(text)


def test_the_host_has_no_ptx_and_runs_for_real(page):
    tab(page, "PTX").click()
    page.select_option("[name=target]", "host")
    expect(tab(page, "PTX")).to_be_disabled()
    expect(tab(page, "LLVM")).to_have_attribute("aria-selected", "true")
    write(page, module("ROOT c = f32[3] constant({1.5, inf, -0.00002})", name="values"))
    compiled(page, "values").click("#run")
    expect(page.locator("#results .values span")).to_have_text(["1.500", "Infinity", "-2.00e-5"])
    expect(page.locator("#results-note")).to_contain_text("on host")


def test_a_link_holds_the_module_the_options_and_the_stage(page, visit, service):
    source = "// naïve ✓\n" + doubling("f32[4]", name="shared")
    page.select_option("[name=target]", "sm_86")
    page.uncheck("[name=tf32]")
    write(page, source)
    tab(compiled(page, "shared"), "PTX").click()
    page.click("#share")
    expect(page.locator("#notice")).to_contain_text("copied")
    link = page.evaluate("navigator.clipboard.readText()")
    other = compiled(visit(link), "shared")
    assert source_of(other) == source
    expect(other.locator("[name=tf32]")).not_to_be_checked()
    expect(other.locator("#output")).to_contain_text(".target sm_86")
    expect(compiled(visit(link[:-20]), "attention").locator("#example")).to_have_value("attention")


def test_a_file_is_opened_and_its_bundle_downloaded(page):
    Path("m.hlo.gz").write_bytes(gzip.compress(SOFTMAX.read_bytes()))
    page.set_input_files("#file", Path("m.hlo.gz").resolve())
    with page.expect_download() as download:
        compiled(page, "softmax").click("#download")
    assert download.value.suggested_filename == "softmax.hlod"
    assert hlod.load(download.value.path()).target == "sm_90"


def test_the_keyboard_is_enough(page):
    page.focus("#source")
    page.keyboard.press("Tab")
    expect(tab(page, "HLO")).to_be_focused()
    page.keyboard.press("ArrowLeft")
    assert STAGES["TFRT"] in stage_text(page)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#results .tensor")).to_be_visible()
    tab(page, "Explorer").press("End")
    expect(page.locator("#workers")).to_contain_text("host")


def test_typing_at_the_end_of_a_long_module_keeps_the_caret_in_sight(page):
    open_file(page, "long.hlo", doubling("f32[4]", name="long") + "// more\n" * 5000)
    compiled(page, "long").press("#source", "Control+End")
    page.keyboard.type("\n\n// the end")
    expect(page.locator("#editor .t-comment", has_text="the end")).to_be_in_viewport()
    assert page.locator("#editor .t-comment").count() < 1000


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    page.reload()
    assert not is_dark()


def test_a_key_is_asked_for_until_it_is_right(visit, locked_service):
    page = visit(locked_service.url)
    for reason, key in [("needs a key", "guess"), ("refused that key", "sesame")]:
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.keyboard.type(key + "\n")
    with page.expect_download():
        compiled(page, "attention").click("#download")
    page.reload()
    compiled(page, "attention")


def test_only_the_pages_own_files_are_served(service):
    assert "default-src 'self'" in service.http.get("/").headers["content-security-policy"]
    assert service.http.get("/explorer/%2e%2e/__init__.py").status_code == 404


def test_the_reference_lists_every_route_and_explains_every_field(page, service):
    page.get_by_role("link", name="API docs").click()
    compiling = page.locator("[id='POST /v1/compile']")
    expect(compiling).to_contain_text('"sm_90" | "sm_100"')
    assert page.evaluate("[...document.querySelectorAll('.content')].every(e => e.scrollHeight <= e.clientHeight)")
    paths = service.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert routes <= set(page.locator("nav a").all_inner_texts())
    assert routes <= set(page.locator(".card:has(header + p + pre) h2").all_inner_texts())  # see hlod_api/examples.py
    unexplained = page.locator("tr:has(td:last-child:empty)")
    assert unexplained.evaluate_all("all => all.map(row => `${row.closest('.card').id}: ${row.innerText}`)") == []
    compiling.get_by_role("link", name="Executable").click()
    expect(page.locator(":target")).to_contain_text("library_calls")
    page.get_by_role("navigation").get_by_role("link", name="GET /v1/workers").click()
    page.reload()
    expect(page.locator("[id='GET /v1/workers']")).to_be_in_viewport()


def test_the_references_examples_work_in_its_order(visit, service):
    for name in ("curl", "jq"):
        tool(name)
    page = visit(f"{service.url}/docs")
    expect(page.locator("pre").first).to_contain_text(service.url)
    script = "\n".join(['curl() { command curl -sS --fail-with-body "$@"; }', *page.locator("pre").all_inner_texts()])
    done = subprocess.run(["bash", "-exo", "pipefail", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-1000:]
    assert '"values":[2.0,4.0]' in done.stdout


def test_the_peak_leads_to_the_lines_that_made_it(page):
    write(page, TWO_PRODUCTS.replace("HloModule products", "HloModule products, num_partitions=4"))
    tab(compiled(page, "products"), "At the peak").click()
    expect(page.locator("#faults .warning")).to_contain_text("compiled for one device")
    expect(page.locator("#buffers")).to_be_hidden()
    page.locator("#peak tbody tr", has_text="f32[64,512]").get_by_role("button", name="5: wide").click()
    assert after_caret(page).lstrip().startswith("wide =")


def test_elided_constants_can_be_allowed(page):
    write(page, module("ROOT c = f32[64] constant({...})", name="dump"))
    expect(page.locator("#faults")).to_contain_text("elided_constants=parameters")
    page.check("[name=elided]")
    compiled(page, "dump")


def run_on_host(page, text):
    """Runs a module, and returns the size of the answer."""
    page.select_option("[name=target]", "host")
    write(page, text)
    with page.expect_response("**/v1/run") as answer:
        compiled(page, "m").click("#run")
    expect(page.locator("#results-note")).to_contain_text("on host")
    return len(answer.value.body())


def test_only_the_first_values_of_each_result_are_fetched_and_shown(page):
    lines = "s = f32[] constant(2.5)", "i = f32[2048,2048] iota(), iota_dimension=1", "e = f32[99999,0] broadcast(s)"
    assert run_on_host(page, module(*lines, "ROOT t = (f32[], f32[2048,2048], f32[99999,0]) tuple(s, i, e)")) < 10_000
    scalar, matrix, empty = page.locator("#results .tensor").all()
    expect(scalar.locator(".values span")).to_have_text(["2.500"])
    expect(matrix).to_contain_text("f32[2048,2048]")
    expect(matrix.locator(".values span")).to_have_text([*(f"{n:#.4g}" for n in range(11)), "…"])
    expect(empty).to_have_text("2: f32[99999,0]")


def test_long_integers_are_exact_and_lie_apart(page):
    numbers = ["9007199254740993", "-9223372036854775808", "7", "9223372036854775807"]
    lines = f"s = s64[4] constant({{{', '.join(numbers)}}})", "u = u64[] constant(18446744073709551615)"
    run_on_host(page, module(*lines, "f = f64[] constant(1e15)", "ROOT t = (s64[4], u64[], f64[]) tuple(s, u, f)"))
    cells = page.locator("#results .values span")
    expect(cells).to_have_text([*numbers, "18446744073709551615", "1.00e+15"])
    assert cells.evaluate_all("all => all.every(cell => cell.scrollWidth <= cell.clientWidth)")


def test_a_typed_module_can_be_had_back_after_an_example(page):
    typed = doubling("f32[4]", name="mine")
    write(page, typed)
    page.press("#example", "ArrowDown")  # at once, before any pause in which it would be saved
    compiled(page, "attention").press("#source", "Control+z")
    assert source_of(compiled(page, "mine")) == typed

    page.select_option("#example", "loop")
    compiled(page, "loop").press("#source", "Enter")  # a second draft must leave the first alone
    page.reload()
    assert source_of(compiled(page, "loop")).startswith("\n")
    page.select_option("#example", page.locator("#drafts option", has_text="mine").last.get_attribute("value"))
    assert source_of(compiled(page, "mine")) == typed


def test_a_module_too_long_for_a_link_survives_a_reload(page):
    text = doubling("f32[4]", name="huge") + f"// {'x' * 996}\n" * 4100
    open_file(page, "huge.hlo", text)
    tab(compiled(page, "huge"), "LLVM").click()
    page.click("#share")
    expect(page.locator("#notice")).to_contain_text("too long for a link")
    page.press("#source", "Enter")
    page.reload()
    assert source_of(compiled(page, "huge")) == "\n" + text
    expect(tab(page, "LLVM")).to_have_attribute("aria-selected", "true")


@pytest.mark.parametrize("where", ["API key", "Workers", "Run"])
def test_a_key_that_is_given_later_clears_the_error(visit, locked_service, where):
    page = visit(locked_service.url)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#faults")).to_contain_text("needs a key")
    page.locator("button", has_text=where).click()
    page.fill("#key-input", "sesame")
    page.press("#key-input", "Enter")
    tab(page, "Explorer").click()
    expect(compiled(page, "attention").locator("#faults li")).to_have_count(0)
    expect(page.locator("#run")).to_be_enabled()


def test_what_is_typed_offline_is_compiled_once_the_service_is_back(page):
    page.context.set_offline(True)
    write(page, doubling("f32[4]", name="offline"))
    expect(page.locator("#faults")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(compiled(page, "offline").locator("#faults li")).to_have_count(0)
    expect(page.locator("#run")).to_be_enabled()
    assert "HloModule offline" in stage_text(page)


def test_on_a_phone_what_a_click_brings_is_in_sight(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#share")
    notice = page.locator("#notice")
    expect(notice).to_contain_text("copied")
    expect(notice).to_be_in_viewport(ratio=1)
    assert notice.evaluate("it => it.scrollWidth <= it.clientWidth")
    page.click("#run")
    expect(page.locator("#results .values")).to_be_in_viewport(ratio=1)
    page.locator("#kernels button").last.click()
    expect(page.locator("#output .mark")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("header").evaluate_all("all => all.every(it => it.scrollWidth <= it.clientWidth)")


def test_a_keystroke_in_a_large_module_touches_only_the_lines_in_sight(page):
    lines = [f'  value.{n} = f32[128,1024]{{1,0}} add(x, x), metadata={{op_name="add"}}' for n in range(11_000)]
    open_file(page, "large.hlo", module("x = f32[128,1024] parameter(0)", *lines, name="large"))
    assert len(source_of(compiled(page, "large"))) > 729_000
    page.press("#source", "Control+End")
    assert len(page.locator("#editor").text_content()) < 20_000
    with page.expect_request("**/v1/compile"):
        page.keyboard.type("// typed")
    assert source_of(page).endswith("}\n// typed")
    page.keyboard.press("Control+f")  # the browser's own search would find only what is in sight
    page.keyboard.type("value.5000 \n")
    expect(page.locator("#editor .cm-searchMatch")).to_be_in_viewport()


def test_a_missing_bracket_is_underlined(page):
    write(page, doubling("f32[4]").replace("(x, x)", "(x, x"))
    expect(page.locator("#faults li")).to_have_text(["4:22this '(' has no closing ')'"])
    expect(page.locator("#editor .underlined")).to_have_text("(")


def test_the_address_keeps_every_tab(page):
    chosen = ["Graph", "Estimate", "At the peak", "Workers"]
    for name in chosen:
        tab(page, name).click()
    page.reload()
    expect(page.locator("#workers")).to_contain_text("host")
    tab(page, "Explorer").click()
    for name, panel in zip(chosen, ["#graph .drawing", "#estimate", "#peak"], strict=False):
        expect(tab(page, name)).to_have_attribute("aria-selected", "true")
        expect(page.locator(panel)).to_be_visible()


def test_a_node_of_the_graph_leads_to_its_kernel(page):
    tab(page, "Graph").click()
    expect(page.locator(".node.library")).to_have_count(5)
    assert page.locator(".node.kernel button").all_inner_texts() == page.locator("#kernels button").all_inner_texts()
    page.select_option("#example", "loop")
    compiled(page, "loop").locator(".node.control").get_by_role("button", name="step").click()
    node = page.locator(".node.kernel", has_text="tanh")
    kernel = node.get_by_role("button").inner_text()
    node.locator("span").first.click()
    expect(page.locator("#output .mark")).to_contain_text(f".entry {kernel}")
    expect(page.locator("#output .mark")).to_be_in_viewport()


def test_a_large_graph_is_drawn_in_parts(page):
    dots = [
        f"x{n + 1} = f32[64,64] dot(x{n}, x{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
        for n in range(130)
    ]
    write(page, module("x0 = f32[64,64] parameter(0)", *dots, name="chain"))
    tab(compiled(page, "chain"), "Graph").click()
    expect(page.locator(".node")).to_have_count(120)
    page.select_option("#graph-part", "main, nodes 121 to 131")
    page.locator(".node").get_by_role("button", name="x119").click()
    expect(page.locator("#graph-part")).to_have_value("main, nodes 1 to 120")
