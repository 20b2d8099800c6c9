// Small values that outlast a reload. A tab has its own, and a new tab starts with the latest from any tab.

export const NAME = `easel ${new URL("..", import.meta.url).pathname}`;
export const thisTab = storageOf("sessionStorage");
export const allTabs = storageOf("localStorage");

export function recall(name) {
  return thisTab.get(name) ?? allTabs.get(name);
}

export function remember(name, value) {
  thisTab.set(name, value);
  allTabs.set(name, value);
}

/** Restores the field, and saves it whenever it changes. The API key is kept only until the tab closes. */
export function rememberField(field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  field[property] = recall(field.name) ?? field[property];
  thisTab.set(field.name, field[property]);
  const save = field.type === "password" ? thisTab.set : remember;
  field.addEventListener("input", () => save(field.name, field[property]));
}

export function setField(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

function storageOf(kind) {
  return {
    get: (name) => unlessBlocked(() => JSON.parse(window[kind].getItem(`${NAME} ${name}`))),
    set: (name, value) => unlessBlocked(() => window[kind].setItem(`${NAME} ${name}`, JSON.stringify(value))),
  };
}

/** The page works without storage, and says so when it cannot save the conversation. */
function unlessBlocked(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
