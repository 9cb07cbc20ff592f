// What the explorer shows, as a URL's fragment. Browsers never send a fragment, so no server or log sees the module.

const LONGEST_SOURCE = 4_000_000;

const through = (stream, data) => new Response(new Blob([data]).stream().pipeThrough(stream));

/** Encodes the state as a fragment, or gives null if the module is too long for a link. */
export async function fragmentOf(state) {
  if (state.source.length > LONGEST_SOURCE) return null;
  const packed = await through(new CompressionStream("deflate-raw"), JSON.stringify(state)).arrayBuffer();
  const base64 = btoa(Array.from(new Uint8Array(packed), (byte) => String.fromCharCode(byte)).join(""));
  return "#" + base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

/** Decodes a fragment, or gives null if it is not one of ours, or was cut short. */
export async function stateOf(fragment) {
  try {
    const binary = atob(fragment.slice(1).replaceAll("-", "+").replaceAll("_", "/"));
    const packed = Uint8Array.from(binary, (character) => character.charCodeAt(0));
    const state = await through(new DecompressionStream("deflate-raw"), packed).json();
    return typeof state.source === "string" ? state : null;
  } catch {
    return null;
  }
}

export async function textOf(file) {
  return file.name.endsWith(".gz") ? through(new DecompressionStream("gzip"), file).text() : file.text();
}
