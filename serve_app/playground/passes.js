// A causal reply's passes: which drafted tokens were kept, which were dropped, and what the model wrote itself.

import { element } from "./dom.js";

const SHOWN_DROPPED = 6; // A draft may have hundreds.

export function showPasses(figure, passes) {
  figure.hidden = false;
  const cells = passes.flatMap(({ source, draft, kept, written }) => [
    ...draft.slice(0, kept).map((token) => cell(token, "kept", `Drafted from the ${source}, and kept`)),
    ...draft.slice(kept, kept + SHOWN_DROPPED).map((token) => cell(token, "dropped", `Drafted from the ${source}, and dropped`)),
    cell(written, "written", "Written by a pass"),
  ]);
  for (const each of cells) figure.querySelector(".canvas").append(each);
}

function cell(token, className, title) {
  return element("span", { className, title }, token.replaceAll("\n", "↵") || "·");
}
