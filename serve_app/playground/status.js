// Says when the server cannot answer yet, and notices when it can again.

import { health } from "./api.js";
import { sleep } from "./dom.js";

const EVERY_MS = 2000;
const SENTENCES = {
  ok: "",
  idle: "The model is asleep. Send a message to wake it, and allow it a few minutes to load.",
  unavailable:
    "The model is loading, which can take a few minutes. A message sent now will wait for it. " +
    "If this lasts, look in the server's log.",
  draining: "The server is stopping. Start it again, and this page will reconnect.",
  unreachable: "The server cannot be reached. Check that it is running, and this page will reconnect.",
};

/** Calls `onAnswer` whenever the server answers, with its state and whether that has changed. */
export async function watchStatus(node, onAnswer) {
  let before = null;
  while (true) {
    const state = await health();
    const hasChanged = state !== before;
    before = state;
    if (hasChanged) node.textContent = SENTENCES[state] ?? SENTENCES.unreachable;
    if (state !== "unreachable") await onAnswer(state, hasChanged);
    await sleep(EVERY_MS);
  }
}
