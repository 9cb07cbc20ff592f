// The user's own modules, kept in this browser so that nothing typed is lost. They are in IndexedDB, since a module
// can be larger than localStorage or a URL allows. Where the browser forbids it, these functions reject.

const MOST_DRAFTS = 20;
const STORES = ["titles", "states"]; // apart, so that listing the drafts reads none of their text

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let database = null;
const opened = (async () => {
  const request = indexedDB.open("hlod-drafts");
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  database = await result(request);
})().catch(() => {});

export const newId = () => `draft-${Date.now()}-${Math.random().toString(36).slice(2, 8)}`;

/** Stores a state. The write starts at once, so it also works while the page is being left. */
export async function save(id, state) {
  if (!database) await opened;
  const name = /(?:HloModule\s+%?|module\s+@)([\w.-]{1,24})/.exec(state.source?.slice(0, 4096) ?? "")?.[1];
  await write((titles, states) => {
    titles.put({ id, name: name ?? "module", time: Date.now() }, id);
    states.put(state, id);
  });
  const oldest = (await list()).slice(MOST_DRAFTS);
  if (oldest.length) await write((...stores) => oldest.forEach(({ id }) => stores.map((store) => store.delete(id))));
}

export async function load(id) {
  await opened;
  return result(database.transaction("states").objectStore("states").get(id));
}

/** Gives each draft's {id, name, time}, with the latest first. */
export async function list() {
  await opened;
  const titles = await result(database.transaction("titles").objectStore("titles").getAll());
  return titles.sort((a, b) => b.time - a.time);
}

function write(change) {
  const transaction = database.transaction(STORES, "readwrite");
  change(...STORES.map((name) => transaction.objectStore(name)));
  transaction.commit();
  return result(transaction);
}
