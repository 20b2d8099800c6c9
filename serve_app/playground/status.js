// Says when the server cannot answer yet, and notices when it can again.

import { health } from "./api.js";

const EVERY_MS = 2000;
const SENTENCES = {
  ok: "",
  idle: "The model is asleep. Send a message to wake it, and allow it a few minutes to load.",
  unavailable: "The model is loading, which can take a few minutes. A message sent now will wait for it. If this lasts, look in the server's log.",
  draining: "The server is stopping. Start it again, and this page will reconnect.",
  unreachable: "The server cannot be reached. Check that it is running, and this page will reconnect.",
};

/** Calls `onChange` with the first state and with each change, unless the server cannot be reached. */
export async function watchStatus(node, onChange) {
  for (let before; ; await new Promise((resolve) => setTimeout(resolve, EVERY_MS))) {
    const state = await health();
    if (state === before) continue;
    before = state;
    node.textContent = SENTENCES[state] ?? SENTENCES.unreachable;
    if (state !== "unreachable") await onChange();
  }
}
