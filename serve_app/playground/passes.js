// A causal reply's passes: which drafted tokens were kept, which were dropped, and what the model wrote itself.

import { tokenCell, Tokens } from "./tokens.js";

const SHOWN_DROPPED = 6; // A draft may have hundreds.

export class Passes {
  constructor(figure) {
    this.figure = figure;
    this.tokens = new Tokens(figure);
  }

  add(passes) {
    this.figure.hidden = false;
    this.tokens.append(passes.flatMap(cellsOf), "Pick a token to see its source.");
  }
}

function cellsOf({ source, draft, kept, written }) {
  const drafted = (token, fate) => tokenCell(token, fate, `drafted from the ${source}, and ${fate}`);
  return [
    ...draft.slice(0, kept).map((token) => drafted(token, "kept")),
    ...draft.slice(kept, kept + SHOWN_DROPPED).map((token) => drafted(token, "dropped")),
    tokenCell(written, "written", "written by a pass"),
  ];
}
