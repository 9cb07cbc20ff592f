// Reads from printed LMHLO when each piece of the arena, and of the results, holds a value.
// A value lives from the op that writes it to the last op that reads it, and through any loop that it was made before.

import { product } from "./format.js";

const ARGUMENT = /(%\w+): memref<(\d+)xi8> \{((?:"[^"]*"|[^}"])*)\}/g;
const OFFSET = /^\s*(%\w+) = arith\.constant (\d+) : index/;
const VIEW = /^\s*(%\w+) = memref\.view (%\w+)\[(%\w+)\].* to memref<((?:\d+x)*)(complex<\w+>|\w+)/;
const OP = /^(\s*)(?:%\w+ = )?"?lmhlo(?:_gpu)?\.(?!terminator)(\w+)"?\(([^)]*)\)/;
const FUSED_ACCESS = /^\s*(?:%\w+ = bufferization\.to_tensor|(memref\.tensor_store) %[\w#]+,) (%\w+)/;

// How many of an op's last operands it writes, where that is not one. Too low a number only joins two lifetimes.
const WRITES = { case: 0, outfeed: 0, all_reduce_done: 0, custom_call: 0, cholesky: 3, infeed: Infinity };
const writesOf = (op) => WRITES[op] ?? (op.startsWith("conv_") ? 2 : 1);

/** Gives {roots: [{kind, bytes}], steps: [op name], values: [{root, offset, bytes, type, first, last}]}. */
export function readLifetimes(lmhlo, entry) {
  const functions = lmhlo.split(/^\s*func\.func /m).slice(1);
  const named = functions.find((text) => [`@${entry}(`, `@"${entry}"(`].some((start) => text.startsWith(start)));
  const [header, ...lines] = (named ?? functions[0] ?? "").split("\n");
  const roots = rootsOf(header);
  const { steps, loops } = stepsOf(lines, roots);
  const values = valuesOf(steps, loops);
  keepResults(values, steps.length - 1);
  return { roots: [...roots.values()], steps: steps.map((step) => step.op), values };
}

function rootsOf(header) {
  const roots = new Map();
  for (const [, name, bytes, attributes] of header.matchAll(ARGUMENT)) {
    if (attributes.includes("hlod.parameter")) continue; // even one that is updated in place is always live
    const kind = attributes.includes("hlod.scratch") ? "arena" : attributes.includes("hlod.result") && "result";
    if (kind) roots.set(name, { kind, bytes: Number(bytes) });
  }
  return roots;
}

function stepsOf(lines, roots) {
  const [offsets, views, steps, loops, open] = [new Map(), new Map(), [], [], []];
  const touch = (name, isWritten) =>
    views.has(name) && steps.at(-1)[isWritten ? "writes" : "reads"].push(views.get(name));
  for (const line of lines) {
    let found;
    if ((found = OFFSET.exec(line))) {
      offsets.set(found[1], Number(found[2]));
    } else if ((found = VIEW.exec(line))) {
      if (roots.has(found[2]))
        views.set(found[1], viewOf(roots.get(found[2]), offsets.get(found[3]), found[4], found[5]));
    } else if ((found = FUSED_ACCESS.exec(line))) {
      touch(found[2], Boolean(found[1]));
    } else if ((found = OP.exec(line))) {
      const [, indent, op, operands] = found;
      if (op === "while") {
        open.push({ closing: `${indent}})`, first: steps.length });
        continue;
      }
      steps.push({ op, reads: [], writes: [] });
      operands.split(", ").forEach((name, index, all) => touch(name, index >= all.length - writesOf(op)));
    } else if (open.length && line.startsWith(open.at(-1).closing)) {
      loops.push({ first: open.pop().first, last: steps.length - 1 });
    }
  }
  return { steps, loops };
}

function viewOf(root, offset, sizes, element) {
  const shape = sizes.split("x").filter(Boolean).map(Number);
  const width = Math.ceil(/\d+/.exec(element)[0] / 8) * (element.startsWith("complex") ? 2 : 1);
  return { root, offset, bytes: product(shape) * width, type: `${element}[${shape}]` };
}

function valuesOf(steps, loops) {
  const [values, held] = [[], new Map()];
  const slotsOf = (root) => held.get(root) ?? held.set(root, new Map()).get(root);
  steps.forEach(({ reads, writes }, now) => {
    const around = loops.filter((loop) => loop.first <= now && now <= loop.last);
    for (const [view, isRead] of [...reads.map((each) => [each, true]), ...writes.map((each) => [each, false])]) {
      const [slots, slot] = [slotsOf(view.root), `${view.offset}+${view.bytes}`];
      if (!slots.has(slot) || (!isRead && slots.get(slot).last < now)) {
        slots.set(slot, { ...view, first: now, last: now });
        values.push(slots.get(slot));
      }
      const value = slots.get(slot);
      const outlived = around.filter((loop) => loop.first > value.first).map((loop) => loop.last);
      value.last = Math.max(value.last, now, ...outlived);
    }
  });
  return values.filter((value) => value.bytes > 0);
}

/** Extends each result's life to the end. The result is the last value that fills its buffer. */
function keepResults(values, end) {
  const filling = values.filter(({ root, bytes }) => root.kind === "result" && bytes === root.bytes);
  for (const value of new Map(filling.map((each) => [each.root, each])).values()) value.last = end;
}
