// The three cards under the panes: kernels and the estimate, memory, and results.

import { Tabs, byId, element, failure, placeholder, table } from "./dom.js";
import { bytes, counted, duration, operations, product, real, typeName } from "./format.js";
import { readLifetimes } from "./lifetimes.js";

const MAX_BOXES = 3000;
export const MAX_VALUES = 12;

/** Makes a card's tabs, each of which shows the elements whose ids start with its value. */
function cardTabs(list, name, suffixes) {
  const show = (view) => {
    for (const { value } of list.children) for (const suffix of suffixes) byId(value + suffix).hidden = value !== view;
  };
  show(new Tabs(list, name, show).value);
}

cardTabs(byId("memory-views"), "memory", [""]);
cardTabs(byId("step-views"), "steps", ["", "-note"]);

function fill(card, note, ...content) {
  Object.assign(byId(`${card}-note`), { textContent: note, title: note });
  byId(card).replaceChildren(...content);
}

export function clearInsights() {
  for (const card of ["kernels", "estimate", "buffers", "results"]) fill(card, "", placeholder("Nothing is compiled."));
  byId("peak").replaceChildren(placeholder("Nothing is compiled."));
}

/** Lists the buffers that are live at the peak. `goTo` shows a line of the module. */
export function showPeak({ peak }, goTo) {
  if (!peak?.count) {
    const why = peak ? "This module needs no temporaries." : "LMHLO comes with its buffers assigned.";
    return byId("peak").replaceChildren(placeholder(why));
  }
  const place = ({ line, instruction }) =>
    line && element("button", { onclick: () => goTo(line, 1) }, `${line}: ${instruction}`);
  const columns = [
    ["Size", (buffer) => bytes(buffer.nbytes), ".number"],
    ["Shape", (buffer) => buffer.shape],
    ["Line", place],
    ["Written by", (buffer) => buffer.op],
    ["Source", (buffer) => buffer.source, ".wide"],
  ];
  const total = `${counted(peak.count, "buffer")} live at once, ${bytes(peak.nbytes)} in all.`;
  byId("peak").replaceChildren(table(columns, peak.largest), element("p.caveat", {}, total));
}

/** Lists the kernels. `times` are a run's milliseconds by kernel or library op, if there has been a run. */
export function showKernels(executable, times, showCode) {
  const kernels = new Map(executable.kernels.map((kernel) => [kernel.name, kernel]));
  const names = [...new Set([...Object.keys(times ?? {}), ...kernels.keys()])];
  const longest = Math.max(...Object.values(times ?? {})) || 1;
  const figure = (field, format) => (name) => (kernels.has(name) ? format(kernels.get(name)[field]) : "");
  const size = (count) => (count ? bytes(count) : element("span.faint", {}, "0"));
  const bar = (name) =>
    element(kernels.has(name) ? "div.bar" : "div.bar.library", { "--share": times[name] / longest });
  const timed = (cell) => (name) => (times && name in times ? cell(name) : "");
  const onGpu = [
    ["Registers", figure("registers", String), ".number"],
    ["Shared", figure("shared_bytes", size), ".number"],
    ["Spills", figure("spill_bytes", size), ".number"],
  ];
  const columns = [
    ["Name", (name) => (kernels.has(name) ? element("button", { onclick: () => showCode(name) }, name) : name)],
    ...(executable.target === "host" ? [] : onGpu),
    [times ? "Time" : "", timed((name) => duration(times[name])), ".number"],
    ["", timed(bar), ".wide"],
  ];
  const { launches, library_calls: calls } = executable;
  const note = `${launches} ${launches === 1 ? "launch" : "launches"} · ${counted(calls, "library call")}`;
  fill("kernels", note, names.length ? table(columns, names) : placeholder("This module needs no kernel of its own."));
}

/** Lists the estimate's steps. An executable that an earlier release stored has no estimate. */
export function showEstimate({ estimate, kernels, target }, showCode) {
  if (!estimate) return fill("estimate", "", placeholder("This executable has no estimate."));
  const names = new Set(kernels.map((kernel) => kernel.name));
  const label = ({ name }) =>
    names.has(name)
      ? element("button", { title: name, onclick: () => showCode(name) }, name)
      : element("span", { title: name }, name);
  const bar = ({ name, ms }) =>
    name !== "all steps"
      ? element(names.has(name) ? "div.bar" : "div.bar.library", { "--share": ms / estimate.by_step[0].ms })
      : "";
  const columns = [
    ["Step", label, ".clipped"],
    ["Count", (step) => step.count.toLocaleString("en"), ".number"],
    ["Moved", (step) => bytes(step.bytes_moved), ".number"],
    ["Operations", (step) => operations(step.flops), ".number"],
    ["Estimate", (step) => duration(step.ms), ".number"],
    ["", bar, ".wide"],
  ];
  const whole = { ...estimate, name: "all steps", count: estimate.steps };
  const rows = table(columns, [whole, ...estimate.by_step]);
  const caveat = element("p.caveat", {}, `Worked out from the figures of ${target}. It is not a measurement.`);
  fill("estimate", `an estimated ${duration(estimate.ms)} on ${target}`, rows, caveat);
}

/** Draws the buffers. Time runs to the right, and addresses upwards: the arena, and above it the results. */
export function showBuffers(executable, lmhlo) {
  const { roots, steps, values } = readLifetimes(lmhlo, executable.key.entry);
  const note = `${bytes(executable.temp_bytes)} of temporaries`;
  if (!values.length) return fill("buffers", note, placeholder("There is no arena to draw."));
  let height = 0;
  for (const root of roots.toSorted((a, b) => a.kind.localeCompare(b.kind))) {
    root.base = height;
    height += root.bytes;
  }
  const box = ({ root, offset, bytes: size, type, first, last }) => {
    const span = `from op ${first + 1} (${steps[first]}) to op ${last + 1} (${steps[last]})`;
    const place = { "--x": first / steps.length, "--y": (root.base + offset) / height };
    const extent = { "--width": (last + 1 - first) / steps.length, "--height": size / height };
    const title = `${type}: ${bytes(size)} at offset ${offset}, ${span}`;
    return element(`div.buffer.${root.kind}`, { title, ...place, ...extent }, element("span", {}, type));
  };
  const drawn = values.toSorted((a, b) => b.bytes - a.bytes).slice(0, MAX_BOXES);
  const summary = `${drawn.length < values.length ? `largest ${drawn.length} of ` : ""}${counted(values.length, "value")}`;
  const axes = `↑ ${bytes(height)}  → ${counted(steps.length, "op")} · ${summary}`;
  const legend = [element("span.arena", {}, "arena"), element("span.result", {}, "results"), element("span", {}, axes)];
  const plot = element("div.plot", { role: "img", ariaLabel: `${summary} in ${bytes(height)}` }, drawn.map(box));
  fill("buffers", note, element("div.picture", {}, plot, element("div.legend", {}, legend)));
}

export const showRunHint = (words) => fill("results", "", placeholder(words));
export const showRunFailure = (error) => fill("results", "", failure(error));

export function showResult({ outputs, outfeed, device, timings_ms }) {
  const caveat = "Random inputs." + (device === "emulator" ? " Emulated on the CPU: these are not a GPU's times." : "");
  const tensors = [
    ...outputs.map((each, n) => tensor(n, each)),
    ...outfeed.map((each, n) => tensor(`outfeed ${n}`, each)),
  ];
  fill("results", `${duration(timings_ms.execute)} on ${device}`, ...tensors, element("p.caveat", {}, caveat));
}

/** Shows a tensor's first values. One that the service has cut short is flat, and has its real shape beside it. */
function tensor(name, { dtype, shape, full_shape, values }) {
  const heading = element("p", {}, `${name}: `, element("span.t-type", {}, typeName(dtype, full_shape ?? shape)));
  const number = (value) => (typeof value === "number" && /^(b?f|c)/.test(dtype) ? real(value) : `${value}`);
  const cell = (value) => (Array.isArray(value) ? `(${value.map(number).join(", ")})` : number(value));
  const cells = [values].flat(shape.length).map(cell);
  if (product(full_shape ?? shape) > cells.length) cells[cells.length - 1] = "…";
  const widest = Math.max(8, ...cells.map((each) => each.length));
  const spans = cells.map((each) => element("span", {}, each));
  return element("div.tensor", {}, heading, element("div.values", { "--widest": widest }, spans));
}
