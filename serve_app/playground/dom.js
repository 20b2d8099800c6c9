/** Children that are strings become text, so nothing from the model is ever read as markup. */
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
    if (!navigator.clipboard) return void window.prompt("Copy this:", copied);
    await navigator.clipboard.writeText(copied);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}

/** Moves the focus only if that takes no keystroke away from another field. */
export function offerFocus(node) {
  const active = document.activeElement;
  const isInUse = active.matches("input, select, textarea") && !active.readOnly && !(active.id === "prompt" && !active.value);
  if (!isInUse) node.focus();
}
