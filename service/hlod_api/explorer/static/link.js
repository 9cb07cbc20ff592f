// What the explorer shows, as a URL's fragment. Browsers never send a fragment, so no server or log sees the module.

const LONGEST_SOURCE = 4_000_000;
const LONGEST_FRAGMENT = 1_000_000; // Firefox opens no URL of over 1 MiB

const through = (stream, data) => new Response(new Blob([data]).stream().pipeThrough(stream));

/** Encodes the state as a fragment, or gives null if the module is too long for a link. */
export async function fragmentOf(state) {
  if ((state.source ?? state.source_b64).length > LONGEST_SOURCE) return null;
  const packed = await through(new CompressionStream("deflate-raw"), JSON.stringify(state)).arrayBuffer();
  const base64 = base64Of(new Uint8Array(packed));
  if (base64.length > LONGEST_FRAGMENT) return null;
  return "#" + base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

/** Decodes a fragment, or gives null if it is not one of ours, or was cut short. */
export async function stateOf(fragment) {
  try {
    const binary = atob(fragment.slice(1).replaceAll("-", "+").replaceAll("_", "/"));
    const packed = Uint8Array.from(binary, (character) => character.charCodeAt(0));
    const state = await through(new DecompressionStream("deflate-raw"), packed).json();
    return typeof (state.source ?? state.source_b64) === "string" ? state : null;
  } catch {
    return null;
  }
}

/** Reads a file as a request holds it: {source} if it is text, and otherwise {source_b64}. */
export async function moduleIn(file) {
  const data = file.name.endsWith(".gz") ? through(new DecompressionStream("gzip"), file) : file;
  const bytes = new Uint8Array(await data.arrayBuffer());
  const isBinary = bytes.subarray(0, 4096).some((byte) => byte < 9);
  return isBinary ? { source_b64: base64Of(bytes) } : { source: new TextDecoder().decode(bytes) };
}

function base64Of(bytes) {
  let binary = "";
  for (let start = 0; start < bytes.length; start += 8192)
    binary += String.fromCharCode(...bytes.subarray(start, start + 8192));
  return btoa(binary);
}
