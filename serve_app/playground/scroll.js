// Keeping the end of the conversation in sight.

import { byId } from "./dom.js";

const NEAR_PIXELS = 80;
const scroller = byId("scroller");

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

/** Makes the change. A reader who was at the end stays there, and one who has scrolled up is left alone. */
export function followingEnd(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;
  change();
  if (wasAtEnd) scrollToEnd();
}
