// Which module is open: an example, a link's, a file's or a draft. One that the user has typed or opened is a draft.

import { text } from "./api.js";
import { byId, element, notify } from "./dom.js";
import * as drafts from "./drafts.js";
import * as explorer from "./explorer.js";
import { moduleIn, stateOf } from "./link.js";

const FIRST_EXAMPLE = "attention";
const SAVING_PAUSE_MS = 300;

const menu = byId("example");

let draft = null; // the open module's id, if it is a draft
let savingTimer = null;
let openings = 0;

/** Makes the open module this draft. The tab's history remembers which, for a reload. */
function setDraft(id) {
  draft = id;
  history.replaceState({ draft }, "");
}

/** Stores the open draft if it has changed. */
export async function save() {
  if (savingTimer === null) return;
  clearTimeout(savingTimer);
  savingTimer = null;
  await drafts.save(draft, explorer.state()).then(listDrafts, () => notify("This browser cannot keep your module."));
}

export function changed({ isEdit }) {
  if (isEdit) openings++; // a module that is still on its way must not replace what is typed
  if (isEdit && !draft) {
    setDraft(drafts.newId());
    menu.value = "";
  }
  clearTimeout(savingTimer);
  if (draft) savingTimer = setTimeout(save, SAVING_PAUSE_MS);
}

async function listDrafts() {
  const titles = await drafts.list().catch(() => []);
  const when = (time) => new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const options = titles.map(({ id, name, time }) => element("option", { value: id }, `${name} · ${when(time)}`));
  const chosen = menu.value;
  byId("drafts").replaceChildren(...options);
  byId("drafts").hidden = !options.length;
  menu.value = chosen || (titles.some(({ id }) => id === draft) ? draft : "");
}

/** Opens what `read` gives, as {state, id, choice}, unless the user has moved on in the meantime. */
async function open(read) {
  const opening = ++openings;
  save();
  const found = await read().catch((error) => notify(error.message));
  if (opening !== openings) return;
  menu.value = found ? (found.choice ?? found.id ?? "") : (draft ?? "");
  if (!menu.selectedOptions.length) menu.value = "";
  if (!found) return;
  save();
  setDraft(found.id ?? null);
  explorer.open(found.state);
  if (found.isNew) changed({ isEdit: false });
}

async function example(name) {
  const source = await text(`../explorer/examples/${name}.${name === "stablehlo" ? "mlir" : "hlo"}`);
  return { state: { source, language: "auto" }, choice: name };
}

async function stored(id) {
  const state = id && (await drafts.load(id).catch(() => null));
  return state && { state, id };
}

export function openChoice() {
  const choice = menu.value;
  if (draft && !choice.startsWith("draft-")) notify("Your module is kept, at the top of the menu.");
  open(() => (choice.startsWith("draft-") ? stored(choice) : example(choice)));
}

/** Opens this tab's draft, which is newer than its address, or else the link's module, or else the first example. */
export function openAddress() {
  const [id, fragment] = [history.state?.draft, location.hash];
  return open(async () => {
    await listDrafts();
    const own = await stored(id);
    const state = !own && (await stateOf(fragment));
    if (own || state) return own || { state };
    if (fragment) notify("That link is damaged or cut short, so here is an example.");
    return example(FIRST_EXAMPLE);
  });
}

export async function openFile({ target: input }) {
  const [file] = input.files;
  const isLmhlo = byId("options").elements.language.value === "lmhlo"; // which cannot be detected
  await open(async () => {
    const module = await moduleIn(file).catch(() => Promise.reject(new Error(`${file.name} cannot be read.`)));
    const state = { ...module, language: isLmhlo && module.source ? "lmhlo" : "auto" };
    return { state, id: drafts.newId(), isNew: true };
  });
  input.value = "";
}
