// Calls to the service, and the key that they carry.

import { byId } from "./dom.js";

const KEY = "hlod-api-key";

export class Problem extends Error {
  constructor({ detail, diagnostics = [] }) {
    super(detail);
    this.diagnostics = diagnostics;
  }
}

/** Calls a route, with `body` as JSON. If the key is refused, it asks the user for one and calls again. */
export async function call(path, { body, signal } = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  const request = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(`v1/${path}`, request).catch((error) => {
    throw signal?.aborted ? error : new Problem({ detail: "The service cannot be reached." });
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const reason = key ? "The service refused that key." : "This service needs a key.";
    if (sessionStorage.getItem(KEY) !== key || (await askForKey(reason))) return call(path, { body, signal });
    throw new Problem({ detail: reason });
  }
  throw new Problem(await response.json().catch(() => ({ detail: `The service answered ${response.status}.` })));
}

export const json = async (path, request) => (await call(path, request)).json();
export const text = async (path, request) => (await call(path, request)).text();

let asking = null;

/** Resolves to whether a key was given. All who ask while the dialog is open share it. */
export function askForKey(reason) {
  const [dialog, input] = [byId("key-dialog"), byId("key-input")];
  asking ??= new Promise((resolve) => {
    byId("key-reason").textContent = reason;
    input.value = dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      if (dialog.returnValue === "save") sessionStorage.setItem(KEY, input.value.trim());
      resolve(dialog.returnValue === "save");
    };
    dialog.showModal();
  });
  return asking;
}
