// The picture of the fused graph. A node leads to its kernel's code, and a loop or a branch to its computations.

import { byId, element } from "./dom.js";
import { counted } from "./format.js";

const MOST_NODES = 120; // in one picture: more are slow to lay out, and hard to read
const MOST_CHARACTERS = 34;
const [CHARACTER, ROW, PADDING] = [6.7, 15, 8]; // in pixels, for the font in cards.css
const MARGIN = 14;
const NO_WORK = ["constant", "broadcast", "reshape", "bitcast", "get-tuple-element"];
const SVG = "http://www.w3.org/2000/svg";

const [menu, frame] = [byId("graph-part"), byId("graph-frame")];

let shown = { text: null, parts: [], showCode: null };

menu.addEventListener("change", draw);

/** Draws the stage `graph`, and returns a note on its size. `showCode` goes to a kernel. */
export async function showGraph(text, showCode) {
  if (text !== shown.text) {
    const parts = text ? JSON.parse(text).computations.flatMap(partsOf) : [];
    const chosen = parts.findIndex(({ label }) => label === menu.value);
    shown = { text, parts, showCode };
    menu.replaceChildren(...parts.map(({ label }) => element("option", {}, label)));
    menu.selectedIndex = Math.max(chosen, 0);
    menu.hidden = parts.length < 2;
    await draw();
  }
  const count = shown.parts.reduce((sum, { nodes }) => sum + nodes.length, 0);
  return counted(count, "node");
}

/** Cuts a computation into pictures. Operands come before their users, so each is a stretch of the program. */
function partsOf({ name, nodes }) {
  // The parameters all come first. Each moves to its first user, so that no picture is only of parameters.
  const parameters = new Map(nodes.filter(({ op }) => op === "parameter").map((node) => [node.name, node]));
  const used = (node) => node.operands.map((operand) => parameters.get(operand)).filter(Boolean);
  const others = nodes.filter(({ op }) => op !== "parameter");
  const ordered = [...new Set([...others.flatMap((node) => [...used(node), node]), ...parameters.values()])];
  const parts = [];
  for (let start = 0; start < ordered.length; start += MOST_NODES) {
    const some = ordered.slice(start, start + MOST_NODES);
    const label = some.length < ordered.length ? `${name}, nodes ${start + 1} to ${start + some.length}` : name;
    parts.push({ computation: name, label, nodes: some });
  }
  return parts;
}

/** Says what a node shows, and where a click on it leads. */
function describe({ name, op, target, shape, fused, kernels, calls }) {
  const ops = Object.entries(fused).map(([each, count]) => (count > 1 ? `${each} ×${count}` : each));
  const title = [`${name} = ${shape} ${target ?? op}`, ops.join(", "), ...kernels].filter(Boolean).join("\n");
  const toCode = (kernel) => ({ text: kernel, follow: () => shown.showCode(kernel) });
  const toPart = (callee) => ({ text: callee, follow: () => turnTo((part) => part.computation === callee) });
  const links = [...kernels.map(toCode), ...calls.map(toPart)];
  const kind = kernels.length ? "kernel" : target ? "library" : calls.length ? "control" : "plain";
  const summary = Object.keys(fused).filter((each) => !NO_WORK.includes(each)).join(" ") || (target ?? op);
  const rows = [`${name}: ${shape}`, ...(["parameter", "get-tuple-element"].includes(op) ? [] : [summary])];
  return { kind, title, rows, links };
}

/** Stands for the operands of a node that are in earlier pictures, and leads to the first of them. */
function elsewhere(names) {
  const follow = () => {
    const { computation } = shown.parts[menu.selectedIndex];
    turnTo((part) => part.computation === computation && part.nodes.some(({ name }) => name === names[0]));
  };
  const text = names.length > 1 ? `${names.length} earlier nodes` : names[0];
  return { kind: "plain", title: names.join(", "), rows: [], links: [{ text, follow }] };
}

function turnTo(isWanted) {
  menu.selectedIndex = shown.parts.findIndex(isWanted);
  menu.focus({ preventScroll: true }); // the button that had the focus is about to go
  draw();
}

async function draw() {
  const { graphlib, layout } = await import("./vendor/dagre.js");
  const part = shown.parts[menu.selectedIndex];
  if (!part) return frame.replaceChildren();
  const graph = new graphlib.Graph().setGraph({ nodesep: 14, edgesep: 8, ranksep: 26 });
  graph.setDefaultEdgeLabel(() => ({}));
  const add = (id, node) => graph.setNode(id, { ...node, ...sizeOf(node) });
  // Ids are numbers, since the library keeps them as an object's keys, and a module may say `constructor`.
  const ids = new Map(part.nodes.map(({ name }, number) => [name, `${number}`]));
  for (const node of part.nodes) {
    const [id, earlier] = [ids.get(node.name), node.operands.filter((name) => !ids.has(name))];
    add(id, describe(node));
    for (const operand of node.operands) if (ids.has(operand)) graph.setEdge(ids.get(operand), id);
    if (earlier.length) add(`before ${id}`, elsewhere(earlier)).setEdge(`before ${id}`, id);
  }
  layout(graph);
  const { width, height } = fit(graph);
  const edges = svg("svg", { width, height, "aria-hidden": true });
  edges.append(...graph.edges().flatMap((edge) => arrow(graph.edge(edge).points)));
  const nodes = graph.nodes().map((id) => box(graph.node(id)));
  const isAnother = frame.dataset.part !== part.label;
  frame.dataset.part = part.label;
  frame.replaceChildren(element("div.drawing", { "--width": `${width}px` }, edges, nodes));
  if (isAnother) frame.scrollTo(graph.node("0").x - frame.clientWidth / 2, graph.node("0").y - 80);
}

/** Moves the picture within its margins, and returns its size. The library's own bounds leave out edges' bends. */
function fit(graph) {
  const points = [...graph.nodes().map((id) => graph.node(id)), ...graph.edges().flatMap((id) => graph.edge(id).points)];
  const left = points.reduce((least, { x, width = 0 }) => Math.min(least, x - width / 2), Infinity);
  const right = points.reduce((most, { x, width = 0 }) => Math.max(most, x + width / 2), -Infinity);
  for (const point of points) [point.x, point.y] = [point.x - left + MARGIN, point.y + MARGIN];
  return { width: right - left + 2 * MARGIN, height: graph.graph().height + 2 * MARGIN };
}

function sizeOf({ rows, links }) {
  const lengths = [...rows, ...links.map(({ text }) => text)].map((text) => Math.min(text.length, MOST_CHARACTERS));
  return { width: Math.max(...lengths) * CHARACTER + 2 * PADDING + 2, height: lengths.length * ROW + PADDING };
}

function box({ kind, title, rows, links, x, y, width, height }) {
  const place = { "--x": `${x}px`, "--y": `${y}px`, "--width": `${width}px`, "--height": `${height}px` };
  const buttons = links.map(({ text, follow }) => element("button", { onclick: follow }, text));
  // The whole node leads where its first button does.
  const onclick = ({ target }) => buttons.includes(target) || links[0]?.follow();
  const lines = rows.map((row) => element("span", {}, row));
  return element(`div.node.${kind}`, { title, onclick, ...place }, lines, buttons);
}

/** Draws a smooth line along these points, with a head at the last. */
function arrow(points) {
  const at = ({ x, y }) => `${x},${y}`;
  const [before, end] = points.slice(-2);
  const middle = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const bends = points.slice(1, -1).map((point, n) => `Q${at(point)} ${at(middle(point, points[n + 2]))}`);
  const degrees = (Math.atan2(end.y - before.y, end.x - before.x) * 180) / Math.PI;
  return [
    svg("path", { class: "edge", d: `M${at(points[0])}${bends.join("")}L${at(end)}` }),
    svg("path", { class: "head", d: "M0,0l-6,3v-6z", transform: `translate(${at(end)}) rotate(${degrees})` }),
  ];
}

function svg(name, attributes) {
  const made = document.createElementNS(SVG, name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  return made;
}
