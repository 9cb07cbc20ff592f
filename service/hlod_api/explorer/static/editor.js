// The module's pane: its text, its faults and the verdict on it.

import { CodeView } from "./code.js";
import { byId, element } from "./dom.js";
import { counted } from "./format.js";

const MLIR = /^(\s|\/\/.*\n)*([#!"]|module\b|func\.)/;
const BINARY = "This module is a binary file. Its stages are shown beside it. Type to replace it.";

let binary = null; // a file that is not text, in base64. It is the module until the user types

const view = new CodeView(byId("editor"), { id: "source", "aria-label": "The module's text" }, () => {
  if (binary) queueMicrotask(() => (view.placeholder = "")); // a view cannot be changed during its own update
  binary = null;
  queueMicrotask(() => byId("editor").dispatchEvent(new Event("edit")));
});

/** Gives a function that returns the module of this moment, as a request holds it. A keystroke thus copies nothing. */
export function snapshot() {
  const [doc, source_b64] = [view.doc, binary];
  return () => (source_b64 ? { source_b64 } : { source: doc.toString() });
}

export function load({ source = "", source_b64 = null }) {
  binary = source_b64;
  view.show(source);
  view.placeholder = binary ? BINARY : "";
}

export function colour(language) {
  const isHlo = language === "auto" ? !MLIR.test(view.doc.sliceString(0, 4096)) : language === "hlo";
  view.language = isHlo ? "hlo" : "mlir";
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

export const goTo = (line, column) => view.goTo({ line, column }, { focus: true });
