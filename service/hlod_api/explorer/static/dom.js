// Building the page. Strings only ever become text nodes, so nothing from a module can be markup.

export const byId = (id) => document.getElementById(id);

/** Makes an element. `tag` may carry classes, as in "td.number". Properties named `--x` are CSS variables. */
export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  if (classes.length) made.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("--")) made.style.setProperty(key, value);
    else made[key] = value;
  }
  for (const child of children.flat()) made.append(child);
  return made;
}

export const placeholder = (text) => element("p.empty", {}, text);
export const failure = (error) => element("p.empty.bad", {}, error.message);

/** Makes a table, where a column is [heading, the cell for a row, its classes]. */
export function table(columns, rows) {
  const headings = columns.map(([heading, , classes = ""]) => element(`th${classes}`, { scope: "col" }, heading));
  const cells = (row) => columns.map(([, cell, classes = ""]) => element(`td${classes}`, {}, cell(row) ?? ""));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, headings)),
    element(
      "tbody",
      {},
      rows.map((row) => element("tr", {}, cells(row))),
    ),
  );
}

/** Scrolls the page to an element's card. That matters on a narrow screen, where the cards lie below each other. */
export const bringIntoView = (inner) => inner.closest(".card").scrollIntoView({ block: "nearest" });

/** Changes a part of the address, without adding to the tab's history. */
export function changeAddress(change) {
  const url = new URL(location.href);
  change(url);
  if (url.href !== location.href) history.replaceState(history.state, "", url);
}

/**
 * A row of tabs, with the keys that ARIA gives them: one stop for Tab, then the arrows, Home and End.
 * The chosen one is in the address's query, under `name`.
 */
export class Tabs {
  constructor(list, name, onChoice) {
    this.name = name;
    this.tabs = [...list.children];
    const choose = (tab) => {
      this.value = tab.value;
      tab.focus();
      onChoice(tab.value);
    };
    for (const tab of this.tabs) tab.addEventListener("click", () => choose(tab));
    list.addEventListener("keydown", (event) => {
      const open = this.tabs.filter((tab) => !tab.disabled);
      const here = open.indexOf(event.target);
      const next = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      choose(open.at(next % open.length));
    });
    this.value = new URLSearchParams(location.search).get(name);
  }

  get value() {
    return this.chosen.value;
  }

  /** Selects a tab. If it is missing or disabled, the nearest enabled one before it is selected, or else the first. */
  set value(value) {
    const upTo = this.tabs.slice(0, this.tabs.findIndex((tab) => tab.value === value) + 1);
    this.chosen = upTo.findLast((tab) => !tab.disabled) ?? this.tabs.find((tab) => !tab.disabled);
    for (const tab of this.tabs) {
      tab.setAttribute("aria-selected", tab === this.chosen);
      tab.tabIndex = tab === this.chosen ? 0 : -1;
    }
    changeAddress(({ searchParams: query }) =>
      this.chosen === this.tabs[0] ? query.delete(this.name) : query.set(this.name, this.value),
    );
  }

  close(values) {
    for (const tab of this.tabs) tab.disabled = values.includes(tab.value);
    this.value = this.value;
  }
}

let noticeTimer;

export function notify(text) {
  byId("notice").textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => byId("notice").replaceChildren(), 6000);
}
