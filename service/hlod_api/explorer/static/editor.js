// The module's pane: its text, its faults and the verdict on it.

import { CodeView } from "./code.js";
import { byId, element } from "./dom.js";
import { counted } from "./format.js";

const source = byId("source");
const view = new CodeView(byId("editor"));

const MLIR = /^(\s|\/\/.*\n)*([#!"]|module\b|func\.)/;

let binary = null; // a file that is not text, in base64. It is the module until the user types

/** Gives the module as a request holds it. */
export const content = () => (binary ? { source_b64: binary } : { source: source.value });

export function load({ source: text = "", source_b64 = null }) {
  [source.value, binary] = [text, source_b64];
  source.placeholder = binary ? "This module is a binary file. Its stages are shown beside it. Type to replace it." : "";
  view.frame.scrollTo(0, 0);
}

export function redraw(language) {
  const isHlo = language === "auto" ? !MLIR.test(source.value.slice(0, 4096)) : language === "hlo";
  view.show(source.value, isHlo ? "hlo" : "mlir");
}

/** Shows how the compile went. `state` is good, busy or bad. */
export function showVerdict(state, words) {
  Object.assign(byId("verdict"), { textContent: words, title: words }).dataset.state = state;
}

export function showFaults(problem) {
  const faults = !problem ? [] : problem.diagnostics?.length ? problem.diagnostics : [{ message: problem.message }];
  const placed = faults.filter((fault) => fault.line);
  view.mark(placed, "fault");
  byId("faults").replaceChildren(...faults.map((fault) => faultItem(fault, "")));
  if (problem) showVerdict("bad", placed.length ? counted(faults.length, "error") : "Not compiled");
}

export function showWarnings(warnings) {
  showFaults(null);
  byId("faults").append(...warnings.map((each) => faultItem({ ...each, message: `warning: ${each.message}` }, ".warning")));
}

function faultItem({ line, column, message }, classes) {
  const place = element("b", {}, line ? `${line}:${column ?? 1}` : "error");
  return element(`li${classes}`, {}, element("button", { onclick: () => line && goTo(line, column ?? 1) }, place, message));
}

export function goTo(line, column) {
  const position = view.lines.slice(0, line - 1).reduce((sum, each) => sum + each.length + 1, column - 1);
  source.focus({ preventScroll: true });
  source.setSelectionRange(position, position);
  view.scrollTo(line);
}

source.addEventListener("input", () => ([binary, source.placeholder] = [null, ""]));

// The textarea never scrolls, since its frame does. A browser may try to, in the instant before the text grows.
source.addEventListener("scroll", () => {
  view.frame.scrollBy(source.scrollLeft, source.scrollTop);
  source.scrollTo(0, 0);
});
