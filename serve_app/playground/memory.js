// What outlasts a reload. It all stays in this browser.

const NAME = `easel ${new URL("..", import.meta.url).pathname}`;

/** Restores each field, and saves it whenever it changes. The API key is kept only until the tab closes. */
export function rememberFields(fields) {
  for (const field of fields) {
    const [key, property] = [`${NAME} ${field.name}`, field.type === "checkbox" ? "checked" : "value"];
    const storage = () => (field.type === "password" ? sessionStorage : localStorage);
    unlessBlocked(() => (field[property] = JSON.parse(storage().getItem(key)) ?? field[property]));
    field.addEventListener("input", () => unlessBlocked(() => storage().setItem(key, JSON.stringify(field[property]))));
  }
}

export function setField(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input"));
}

function unlessBlocked(action) {
  try {
    action();
  } catch {
    // The page works without storage, and says so when it cannot save the conversation.
  }
}

// The conversation is in IndexedDB, since one photo would fill localStorage.
export function loadConversation() {
  return withStore("readonly", (store) => store.get("latest"));
}

export function saveConversation(conversation) {
  return withStore("readwrite", (store) => store.put(conversation, "latest"));
}

let database;

async function withStore(mode, action) {
  database ??= settled(Object.assign(indexedDB.open(NAME), { onupgradeneeded: ({ target }) => target.result.createObjectStore("conversations") }));
  return settled(action((await database).transaction("conversations", mode).objectStore("conversations")));
}

function settled(request) {
  return new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));
}
