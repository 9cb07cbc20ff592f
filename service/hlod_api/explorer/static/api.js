// Calls to the service, and the key that they carry.

import { byId } from "./dom.js";

const KEY = "hlod-api-key";

const RETRY_MS = 2000;
const AWAY = [502, 503]; // what a proxy, or a service that is starting or stopping, answers

/** Sends "restored" when a call that failed may now work: a key was given, or the service is back. */
export const connection = new EventTarget();
const restored = () => connection.dispatchEvent(new Event("restored"));

export class Problem extends Error {
  constructor({ detail, diagnostics = [], status }) {
    super(detail);
    this.diagnostics = diagnostics;
    this.isInTheModule = status === 413 || status === 422; // so that asking again cannot help
  }
}

let isWaiting = false;

async function awaitService() {
  if (isWaiting) return;
  isWaiting = true;
  do await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  while (!(await fetch("readyz").catch(() => null))?.ok);
  isWaiting = false;
  restored();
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
    if (signal?.aborted) throw error;
    awaitService();
    throw new Problem({ detail: "The service cannot be reached. The page will go on when it can." });
  });
  if (response.ok) return response;
  if (AWAY.includes(response.status)) awaitService();
  if (response.status === 401) {
    const reason = key ? "The service refused that key." : "This service needs a key.";
    if (sessionStorage.getItem(KEY) !== key || (await askForKey(reason))) return call(path, { body, signal });
    throw new Problem({ detail: reason });
  }
  throw new Problem(await response.json().catch(() => ({ detail: `The service answered ${response.status}.` })));
}

export const json = async (path, request) => (await call(path, request)).json();
export const text = async (path, request) => (await call(path, request)).text();

/** Parses JSON. An integer that a JavaScript number might round, such as an s64, becomes the string of its digits. */
export const parseExactly = (text) =>
  JSON.parse(text.replace(/"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g, (it) => (/^-?\d{16,}$/.test(it) ? `"${it}"` : it)));

let asking = null;

/** Resolves to whether a key was given. All who ask while the dialog is open share it. */
export function askForKey(reason) {
  const [dialog, input] = [byId("key-dialog"), byId("key-input")];
  asking ??= new Promise((resolve) => {
    byId("key-reason").textContent = reason;
    input.value = dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      resolve(dialog.returnValue === "save");
      if (dialog.returnValue !== "save") return;
      sessionStorage.setItem(KEY, input.value.trim());
      restored();
    };
    dialog.showModal();
  });
  return asking;
}
