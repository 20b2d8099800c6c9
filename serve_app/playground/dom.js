// Small helpers for the page's elements.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);
export const fields = byId("options").elements;

/** Children that are strings become text, and are never read as markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** `text` gives what to copy, or null for nothing. */
export function copyButton(label, text, button = element("button", { type: "button" }, label)) {
  button.onclick = async () => {
    const copied = text();
    if (copied === null) return;
    // Browsers offer the clipboard only on HTTPS and localhost.
    if (!navigator.clipboard) {
      window.prompt("Copy this:", copied);
      return;
    }
    await navigator.clipboard.writeText(copied);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), COPIED_MS);
  };
  return button;
}

/** Moves the focus only if that takes no keystroke away from another field. */
export function offerFocus(node) {
  const active = document.activeElement;
  const isEditable = active.matches("input, select, textarea") && !active.readOnly;
  const isEmptyPrompt = active.id === "prompt" && !active.value;
  if (!isEditable || isEmptyPrompt) node.focus();
}

export function thumbnail(url) {
  return element("img", { src: url, alt: "An attached image" });
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
