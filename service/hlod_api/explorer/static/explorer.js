// The explorer proper: compiles what is in the editor, and keeps every view of it up to date.

import * as api from "./api.js";
import { CodeView } from "./code.js";
import { Tabs, bringIntoView, byId, changeAddress, element, notify } from "./dom.js";
import * as editor from "./editor.js";
import { counted, duration } from "./format.js";
import { showGraph } from "./graph.js";
import * as insights from "./insights.js";
import { fragmentOf } from "./link.js";

const TYPING_PAUSE_MS = 400;
const LANGUAGE_OF = { hlo: "hlo", lmhlo: "mlir", gpu: "mlir", llvm: "llvm", ptx: "ptx", tfrt_gpu: "mlir" };

const fields = byId("options").elements;
const output = new CodeView(byId("output"), { "aria-label": "The stage's text" });
const stages = new Tabs(byId("stages"), "stage", () => showStage());

/** One state of the module and its options. A newer one aborts its requests, which cancels their jobs. */
class Attempt {
  executable = null;
  hasFailed = false; // for a reason outside the module, such as a missing key
  #control = new AbortController();
  #texts = new Map();
  #module = editor.snapshot();
  #request = null;

  constructor() {
    this.options = { target: fields.target.value, language: fields.language.value, optimize: fields.optimize.checked };
    this.options.precision = fields.tf32.checked ? "default" : "highest";
    if (fields.sizes.value.trim()) this.options.sizes = fields.sizes.value;
    if (fields.elided.checked) this.options.elided_constants = "parameters";
  }

  get request() {
    return (this.#request ??= { ...this.#module(), ...this.options });
  }

  get signal() {
    return this.#control.signal;
  }

  abort() {
    this.#control.abort();
  }

  ask(path, more = {}) {
    return api.call(path, { body: { ...this.request, ...more }, signal: this.signal });
  }

  async stageText(stage) {
    if (!this.#texts.has(stage))
      this.#texts.set(
        stage,
        this.ask("lower", { stage }).then((answer) => answer.text()),
      );
    return this.#texts.get(stage).catch((error) => {
      this.#texts.delete(stage);
      throw error;
    });
  }
}

let attempt = new Attempt();
let shownStage = null;
let typingTimer;
let isOpen = false;

export const state = () => attempt.request;
export const hasModule = () => isOpen;

/** Compiles again if the last try failed for a reason that may have passed. */
export const recover = () => attempt.hasFailed && compile();

/** Shows a request's module and options, at a stage. A choice of target, language or stage that is left out stays. */
export function open({ source, source_b64, target, language, sizes, optimize, precision, elided_constants, stage }) {
  for (const [select, value] of [
    [fields.target, target],
    [fields.language, language],
  ]) {
    if ([...select.options].some((option) => option.value === value)) select.value = value;
  }
  if (optimize !== undefined) fields.optimize.checked = optimize;
  if (precision !== undefined) fields.tf32.checked = precision !== "highest";
  fields.elided.checked = elided_constants === "parameters";
  fields.sizes.value = sizes ?? "";
  byId("sizes").hidden = !sizes; // until a module asks for them
  editor.load({ source, source_b64 });
  shownStage = null;
  return compile(stage);
}

export function edited() {
  begin();
  typingTimer = setTimeout(compile, TYPING_PAUSE_MS);
}

function begin() {
  clearTimeout(typingTimer);
  attempt.abort();
  [attempt, isOpen] = [new Attempt(), true];
  editor.colour(fields.language.value);
  editor.showVerdict("busy", "Compiling…");
  byId("download").disabled = true;
  markStale(["stage", "kernels", "estimate", "buffers", "peak", "results"], true);
}

export async function compile(stage = stages.value) {
  begin();
  const current = attempt;
  const { target, language } = current.options;
  stages.close([target === "host" && "ptx", ...(language === "lmhlo" ? ["hlo", "graph"] : [])]);
  stages.value = stage;
  updateLink();
  showStage();
  try {
    current.executable = await (await current.ask("compile")).json();
    showExecutable(current.executable);
    insights.showBuffers(current.executable, await current.stageText("lmhlo"));
  } catch (error) {
    if (current.signal.aborted) return;
    current.hasFailed = !error.isInTheModule;
    editor.showFaults(error);
    if (error.message.includes("the option `sizes`")) byId("sizes").hidden = false;
    insights.clearInsights();
  }
  if (current !== attempt) return;
  byId("run").disabled = !current.executable && !current.hasFailed; // after a failure, it tries again
  markStale(["kernels", "estimate", "buffers", "peak", "results"], false);
}

function showExecutable(executable) {
  const ms = Object.values(executable.timings_ms).reduce((a, b) => a + b, 0);
  const how = executable.cached ? "from the cache" : `compiled in ${duration(ms)}`;
  editor.showWarnings(executable.warnings);
  insights.showPeak(executable, editor.goTo);
  editor.showVerdict("good", `${executable.name} · ${how} · ${executable.id.slice(0, 12)}`);
  insights.showKernels(executable, null, showCode);
  insights.showEstimate(executable, showCode);
  insights.showRunHint("Run it on random inputs to see its results, and each kernel's time.");
  byId("download").disabled = false;
}

async function showStage() {
  const [current, stage] = [attempt, stages.value];
  markStale(["stage"], true);
  const { text = "", error } = await current.stageText(stage).then(
    (text) => ({ text }),
    (error) => ({ error }),
  );
  if (current !== attempt || stage !== stages.value) return;
  if (error && !error.isInTheModule) current.hasFailed = true;
  // half-way through an edit, the reader keeps their place
  const isKept = error && shownStage === stage;
  const note = isKept ? "before your edit" : await drawStage(stage, text);
  if (current !== attempt || stage !== stages.value) return;
  markStale(["stage"], false);
  byId("stage").classList.toggle("is-stale", Boolean(isKept));
  if (!isKept) shownStage = error ? null : stage;
  const failure = error?.diagnostics?.length ? "not reached" : error?.message; // the editor lists a module's faults
  byId("stage-note").textContent = isKept ? note : (failure ?? note);
}

/** Shows a stage's text or the graph, and returns a note on its size. */
function drawStage(stage, text) {
  [byId("graph").hidden, byId("output").hidden] = [stage !== "graph", stage === "graph"];
  if (stage === "graph") return showGraph(text, showCode).catch(() => "the graph cannot be drawn");
  output.language = LANGUAGE_OF[stage];
  output.show(text.trimEnd(), { keepPlace: shownStage === stage });
  return counted(text ? output.doc.lines : 0, "line");
}

/** Goes to a kernel's code, in this stage if it has any, and else in the last one that has. */
async function showCode(kernel) {
  if (!["gpu", "llvm", "ptx"].includes(stages.value)) stages.value = "ptx";
  await showStage();
  const isStart = (text) => /gpu\.func|^define|\.entry/.test(text) && text.split(/\W/).includes(kernel);
  const line = 1 + [...output.doc.iterLines()].findIndex(isStart);
  if (!line) return notify(`${kernel} is not in this stage.`);
  output.mark([{ line }], "found");
  output.goTo({ line });
}

export async function run() {
  if (!attempt.executable) await compile();
  const current = attempt;
  if (!current.executable) return;
  insights.showRunHint("Running…");
  bringIntoView(byId("results"));
  try {
    const emulate = !(await hasDeviceFor(current.options.target));
    const asked = { inputs: "random", profile: true, emulate, encoding: "values", preview: insights.MAX_VALUES };
    const result = api.parseExactly(await (await current.ask("run", asked)).text());
    insights.showResult(result);
    insights.showKernels(result.executable, result.kernel_ms, showCode);
  } catch (error) {
    if (!current.signal.aborted) insights.showRunFailure(error);
  }
}

/** Says whether a worker can run the target. A GPU runs its own target and the older ones. */
async function hasDeviceFor(target) {
  const generation = (name) => Number(name.replace("sm_", ""));
  if (target === "host") return true;
  return (await api.json("workers")).items.some((worker) => generation(worker.target) >= generation(target));
}

export async function download() {
  const { id, name } = attempt.executable;
  try {
    const href = URL.createObjectURL(await (await api.call(`executables/${id}/bundle`)).blob());
    element("a", { href, download: `${name}.hlod` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    notify(error.message);
  }
}

export async function share() {
  if (!(await updateLink())) return notify("This module is too long for a link. It is kept in this browser.");
  try {
    await navigator.clipboard.writeText(location.href);
    notify("The link is copied. It holds the module and the options.");
  } catch {
    notify("The link is in the address bar."); // browsers give the clipboard only to HTTPS and to localhost
  }
}

/** Keeps the address bar a link to what is shown. */
async function updateLink() {
  const current = attempt;
  const fragment = await fragmentOf(current.request);
  if (current === attempt) changeAddress((url) => (url.hash = fragment ?? ""));
  return fragment;
}

function markStale(ids, isStale) {
  for (const id of ids) {
    byId(id).classList.toggle("is-stale", isStale);
    byId(id).ariaBusy = isStale;
  }
}
