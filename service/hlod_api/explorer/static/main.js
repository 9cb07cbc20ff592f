// Connects the page's controls, and opens the link's module or the first example.

import { askForKey } from "./api.js";
import { Tabs, byId, notify } from "./dom.js";
import * as explorer from "./explorer.js";
import { moduleIn, stateOf } from "./link.js";
import { showListing } from "./listings.js";

const THEME = "hlod-theme";

const root = document.documentElement;
const example = byId("example");
const pages = new Tabs(byId("pages"), showPage);

function showPage(name) {
  for (const page of document.querySelectorAll("main")) page.hidden = page.id !== name;
  if (name !== "explorer") showListing(name);
}

async function openExample(name) {
  example.value = name;
  const answer = await fetch(`explorer/examples/${name}.${name === "stablehlo" ? "mlir" : "hlo"}`).catch(() => null);
  if (!answer?.ok) return notify("The service cannot be reached.");
  explorer.open({ source: await answer.text(), language: "auto" });
}

function openOwn(state) {
  example.value = "";
  explorer.open(state);
}

async function openLink() {
  const state = await stateOf(location.hash);
  if (state) return openOwn(state);
  if (location.hash) notify("That link is damaged or cut short, so here is an example.");
  openExample(example.options[1].value);
}

async function openFile({ target: input }) {
  const [file] = input.files;
  const isLmhlo = byId("options").elements.language.value === "lmhlo"; // which cannot be detected
  await moduleIn(file).then(
    (module) => openOwn({ ...module, language: isLmhlo && module.source ? "lmhlo" : "auto" }),
    () => notify(`${file.name} cannot be read.`),
  );
  input.value = "";
}

function switchTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = isDark ? "light" : "dark"));
}

async function changeKey() {
  if (!(await askForKey("Needed where the service has HLOD_API_KEYS set."))) return;
  explorer.compile();
  showPage(pages.value);
}

const HANDLERS = [
  ["source", "input", () => ((example.value = ""), explorer.edited())],
  ["options", "change", ({ target }) => (target === example ? openExample(example.value) : explorer.compile())],
  ["options", "submit", (event) => event.preventDefault()],
  ["open", "click", () => byId("file").click()],
  ["file", "change", openFile],
  ["run", "click", explorer.run],
  ["download", "click", explorer.download],
  ["share", "click", explorer.share],
  ["theme", "click", switchTheme],
  ["key", "click", changeKey],
];
for (const [id, event, handler] of HANDLERS) byId(id).addEventListener(event, handler);
for (const listing of document.querySelectorAll(".listing")) {
  listing.querySelector("header button").addEventListener("click", () => showListing(listing.id));
}
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || pages.value !== "explorer") return;
  event.preventDefault();
  explorer.run();
});
addEventListener("hashchange", openLink);

root.dataset.theme = localStorage.getItem(THEME) ?? "";
openLink();
