// Numbers and types as a person reads them.

const short = (number) => Number(number.toPrecision(3)).toString();

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const typeName = (dtype, shape) => `${dtype}[${shape.join(",")}]`;
export const product = (numbers) => numbers.reduce((a, b) => a * b, 1);

export function real(number) {
  const size = Math.abs(number);
  return size && (size < 0.01 || size >= 9999) ? number.toExponential(2) : number.toPrecision(4);
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return power ? `${short(count / 1024 ** power)} ${"KMGT"[power - 1]}iB` : `${count} B`;
}

export function operations(count) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return power ? `${short(count / 1000 ** power)} ${"kMGTP"[power - 1]}` : `${count}`;
}

export function duration(ms) {
  if (ms < 1) return `${short(ms * 1000)} µs`;
  return ms < 1000 ? `${short(ms)} ms` : `${short(ms / 1000)} s`;
}
