// Connects the page's controls to the chat and the server.

import { describeServer } from "./api.js";
import * as chat from "./chat.js";
import { asCurl } from "./curl.js";
import { byId, copyButton, element, fields } from "./dom.js";
import { rememberField, setField } from "./memory.js";
import { dismissProblem, showProblem } from "./problems.js";
import { followingEnd } from "./scroll.js";
import { watchStatus } from "./status.js";
import { SUGGESTIONS } from "./suggestions.js";

function connectSettings() {
  const form = byId("options");
  form.querySelectorAll("[name]").forEach(rememberField);
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = ({ target }) => {
    dismissProblem(target.name, "request");
    chat.dropOverride(target.name);
  };
  fields.key.onchange = greet;
  byId("models").onchange = () => setField(fields.model, byId("models").value);
  byId("settings").open = !matchMedia("(max-width: 46rem)").matches;
}

function connectComposer() {
  const prompt = byId("prompt");
  rememberField(prompt);
  prompt.oninput = () => dismissProblem("request");
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    chat.send();
  };
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") chat.stop();
  });
  byId("composer").onsubmit = (event) => event.preventDefault();
  byId("send").onclick = firstClickOnly(chat.send);
  byId("stop").onclick = firstClickOnly(chat.stop);
  byId("suggestions").append(...SUGGESTIONS.map(suggestionButton));
}

/** Send and Stop take each other's place, so a double click on one ends on the other. */
function firstClickOnly(action) {
  return (event) => {
    if (event.detail <= 1) action();
  };
}

function suggestionButton(suggestion) {
  const onclick = firstClickOnly(() => chat.suggest(suggestion));
  return element("button", { type: "button", onclick }, suggestion.prompt);
}

function curlCommand() {
  try {
    return asCurl(chat.currentRequest(), Boolean(fields.key.value));
  } catch (error) {
    showProblem(error);
    return null;
  }
}

async function greet() {
  try {
    const server = await describeServer(fields.key.value);
    followingEnd(() => showServer(server));
    dismissProblem("key");
    chat.renderAnswers();
  } catch (error) {
    showProblem(error);
  }
}

function showServer({ model, adapters, demo }) {
  const picker = byId("models");
  picker.replaceChildren(new Option(model, ""), ...adapters.map((name) => new Option(name)));
  if (!adapters.includes(fields.model.value)) fields.model.value = "";
  picker.value = fields.model.value;
  byId("demo").hidden = !demo;
  byId("suggestions").hidden = !demo;
}

async function onServerAnswer(state, hasChanged) {
  const wasCutOff = dismissProblem("connection");
  if (hasChanged && state === "ok") dismissProblem("server");
  if (hasChanged || wasCutOff) await greet();
}

connectSettings();
connectComposer();
copyButton("Copy as curl", curlCommand, byId("curl"));
byId("clear").onclick = chat.startNewChat;
watchStatus(byId("status"), onServerAnswer);
