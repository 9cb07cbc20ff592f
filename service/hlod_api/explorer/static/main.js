// Connects the page's controls, and opens the link's module or the first example.

import { askForKey, connection } from "./api.js";
import { Tabs, byId } from "./dom.js";
import * as explorer from "./explorer.js";
import { showListing } from "./listings.js";
import * as modules from "./modules.js";

const THEME = "hlod-theme";

const root = document.documentElement;
const pages = new Tabs(byId("pages"), "tab", showPage);

function showPage(name) {
  for (const page of document.querySelectorAll("main")) page.hidden = page.id !== name;
  if (name !== "explorer") showListing(name);
}

function switchTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = isDark ? "light" : "dark"));
}

function recover() {
  if (explorer.hasModule()) explorer.recover();
  else modules.openAddress();
  showPage(pages.value);
}

function edited() {
  explorer.edited();
  modules.changed({ isEdit: true });
}

function optionChanged({ target }) {
  if (target.id === "example") return modules.openChoice();
  explorer.compile();
  modules.changed({ isEdit: false });
}

const HANDLERS = [
  ["editor", "edit", edited],
  ["options", "change", optionChanged],
  ["options", "submit", (event) => event.preventDefault()],
  ["open", "click", () => byId("file").click()],
  ["file", "change", modules.openFile],
  ["run", "click", explorer.run],
  ["download", "click", explorer.download],
  ["share", "click", explorer.share],
  ["theme", "click", switchTheme],
  ["key", "click", () => askForKey("Needed where the service has HLOD_API_KEYS set.")],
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
addEventListener("hashchange", modules.openAddress);
addEventListener("beforeunload", modules.save);
document.addEventListener("visibilitychange", modules.save); // a phone gives no other notice before it drops a page
connection.addEventListener("restored", recover);

root.dataset.theme = localStorage.getItem(THEME) ?? "";
showPage(pages.value);
modules.openAddress();
