// Each tab's conversation. They are in IndexedDB, since one photo would fill localStorage.

import { allTabs, NAME, thisTab } from "./memory.js";

const STORE = "conversations";
const MOST_KEPT = 20;
const KEY_IN_0_1 = "latest"; // Release 0.1.0 had one conversation for all tabs.

const { ownKey, firstKey } = chooseKeys();
let database = null;

export async function loadConversation() {
  const opening = indexedDB.open(NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  database = await resultOf(opening);
  const saved = await resultOf(database.transaction(STORE).objectStore(STORE).get(firstKey));
  return { saved, isCopy: firstKey !== ownKey };
}

/** It commits before it first waits, so that a page that is closing can still call it. */
export async function saveConversation(conversation) {
  const others = recentKeys().filter((key) => key !== ownKey);
  const recent = [ownKey, ...others];
  const transaction = database.transaction(STORE, "readwrite");
  const store = transaction.objectStore(STORE);
  store.put(conversation, ownKey);
  for (const key of recent.splice(MOST_KEPT)) store.delete(key);
  transaction.commit();
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  // Only now, so that a new tab is never sent to a conversation that could not be saved.
  allTabs.set("conversations", recent);
}

/** The newest comes first. */
function recentKeys() {
  return allTabs.get("conversations") ?? [KEY_IN_0_1];
}

/** A reloaded tab keeps its key. A new or duplicated one takes a key of its own, and starts from a copy. */
function chooseKeys() {
  const inherited = thisTab.get("conversation");
  // A duplicate inherits sessionStorage from a page that is still open, and a reload from one that has closed.
  const isReload = inherited && !thisTab.get("is open");
  const ownKey = isReload ? inherited : crypto.getRandomValues(new Uint32Array(2)).join("-");
  thisTab.set("conversation", ownKey);
  thisTab.set("is open", true);
  addEventListener("pageshow", () => thisTab.set("is open", true));
  addEventListener("pagehide", () => thisTab.set("is open", false));
  return { ownKey, firstKey: inherited ?? recentKeys()[0] };
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
