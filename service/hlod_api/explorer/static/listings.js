// The pages of plans and of workers.

import { json } from "./api.js";
import { byId, element, failure, placeholder, table } from "./dom.js";
import { bytes, counted, duration, typeName } from "./format.js";

const MAX_ARRAYS = 4; // of a kernel's operands, and of its results
const ATTENTION_EXTRAS = ["causal", "lengths", "bias", "statistics"];

const type = (text) => element("span.t-type", {}, text);
const faint = (text, title = "") => element("span.faint", { title }, text);
const spaced = (parts) => parts.flatMap((part, at) => (at ? [" ", part] : [part]));

function some(shapes) {
  const more = shapes.length - MAX_ARRAYS;
  const rest = more > 0 ? [faint(`and ${more} more`, shapes.join("\n"))] : [];
  return [...shapes.slice(0, MAX_ARRAYS).map(type), ...rest];
}

const named = (problem, names) =>
  names
    .filter((name) => problem[name])
    .map((name) => element("span", {}, faint(`${name}\u00a0`), type(typeName(problem[name].dtype, problem[name].dims))));

function withExtras({ kind, bias, side_input, addend, activation, tf32 }) {
  const added = [addend && "addend", bias && "bias", side_input && "side input"];
  const parts = [kind, ...added, activation !== "none" && activation];
  return [parts.filter(Boolean).join(" + "), faint(tf32 ? " TF32" : "")];
}

// For each kind of problem: its name, its arrays, and all else that tells two problems apart.
const KINDS = {
  gemm: {
    name: withExtras,
    arrays({ dtype, result_dtype, batch, m, n, k }) {
      const matrices = (dtype, ...sides) => type(typeName(dtype, batch === 1 ? sides : [batch, ...sides]));
      return [matrices(dtype, m, k), "×", matrices(dtype, k, n), "→", matrices(result_dtype, m, n)];
    },
    details: ({ trans_a, trans_b, ld, strides }) => [
      trans_a + trans_b,
      `ld ${ld.join(",")}`,
      strides.some(Boolean) && `strides ${strides.join(",")}`,
    ],
  },
  attention: {
    name: (problem) => ["attention", ...ATTENTION_EXTRAS.filter((name) => problem[name])].join(" + "),
    arrays: (problem) => named(problem, ["q", "k", "v", "bias"]),
    details: ({ window, target, digest }) => [window && `window ${window}`, target, digest.slice(0, 12)],
  },
  kernel: {
    name: ({ op }) => ["kernel ", faint(op)],
    arrays: ({ operands, results }) => [...some(operands), "→", ...some(results)],
    details: ({ schedule, target, digest }) => [schedule, target, digest.slice(0, 12)],
  },
  convolution: {
    name: withExtras,
    arrays: (problem) => named(problem, ["x", "w", "y"]),
    details: (problem) => [
      `stride ${problem.stride.join("×")}`,
      problem.padding.some(Boolean) && `padding ${problem.padding.join("×")}`,
      problem.dilation.some((gap) => gap !== 1) && `dilation ${problem.dilation.join("×")}`,
      problem.reversed && "reversed",
      [layout(problem.x, "NC"), layout(problem.w, "OI"), layout(problem.y, "NC")].join(" "),
    ],
  },
};

/** Names a convolution's tensor's dimensions from major to minor, as in NHWC. */
function layout({ strides }, leading) {
  const letters = [...leading, ..."DHW".slice(Math.max(5 - strides.length, 0))];
  const order = [...strides.keys()].sort((a, b) => strides[b] - strides[a]);
  return order.map((dimension) => letters[dimension]).join("");
}

const kindOf = (problem) => KINDS[problem.kind] ?? KINDS.convolution;

function choice({ problem, engine, knobs }) {
  const settings = Object.entries(knobs).map(([knob, value]) => `${knob}=${value}`).join(" ");
  if (problem.kind === "kernel") return settings;
  if (problem.kind === "attention") return engine ? "cuDNN" : "hlod's kernel";
  return problem.kind === "gemm" && !engine ? "the untuned call" : [`engine ${engine} `, faint(settings)];
}

const wrapping = (content) => element("div.wrapping", {}, content);

function workerState({ busy }) {
  const state = element("span.state", {}, busy ? "busy" : "idle");
  state.dataset.state = busy ? "busy" : "good";
  return state;
}

const LISTINGS = {
  plans: {
    noun: "plan",
    query: { limit: 200, kind: "all" },
    whenEmpty: "No plan is stored yet. A run tunes convolutions and attention, and autotune tunes all kinds.",
    columns: [
      ["Kind", ({ problem }) => kindOf(problem).name(problem)],
      ["Arrays", ({ problem }) => wrapping(spaced(kindOf(problem).arrays(problem)))],
      ["Details", ({ problem }) => wrapping(kindOf(problem).details(problem).filter(Boolean).join(", "))],
      ["Device", (plan) => wrapping(plan.device)],
      ["Choice", (plan) => wrapping(choice(plan))],
      ["Workspace", (plan) => bytes(plan.workspace_bytes), ".number"],
      ["Time", (plan) => duration(plan.time_ms), ".number"],
      ["Key", (plan) => element("span.faint", { title: plan.key }, plan.key.slice(0, 12))],
    ],
  },
  workers: {
    noun: "worker",
    whenEmpty: "No worker is running.",
    columns: [
      ["State", workerState],
      ["Id", (worker) => worker.id],
      ["Device", (worker) => worker.device],
      ["Target", (worker) => worker.target],
      ["Tunes plans for", (worker) => worker.plan_device],
    ],
  },
};

/** Shows the plans or the workers. With `known` and a `cursor`, it adds a page to what is shown. */
export async function showListing(name, known = [], cursor = null) {
  const { noun, query, whenEmpty, columns } = LISTINGS[name];
  const [note, content] = [byId(name).querySelector("header p"), byId(name).querySelector(".content")];
  try {
    const page = await json(`${name}?${new URLSearchParams({ ...query, ...(cursor && { cursor }) })}`);
    const items = [...known, ...page.items];
    const more = element("button", { onclick: () => showListing(name, items, page.next) }, "Show more");
    note.textContent = (page.next ? "the first " : "") + counted(items.length, noun);
    content.replaceChildren(items.length ? table(columns, items) : placeholder(whenEmpty));
    if (page.next) content.append(element("p.caveat", {}, more));
  } catch (error) {
    note.textContent = "";
    content.replaceChildren(failure(error));
  }
}
