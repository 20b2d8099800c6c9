// The message that is being written: its text and its images.

import { byId, element, thumbnail } from "./dom.js";
import { setField } from "./memory.js";
import { partsOf, questionOf } from "./request.js";

export class Composer {
  #box = byId("prompt");
  #imageUrls = [];
  #onImagesChanged;

  constructor(onImagesChanged) {
    this.#onImagesChanged = onImagesChanged;
    const picker = byId("files");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attachFiles([...picker.files]);
      picker.value = "";
    };
    this.#box.onpaste = (event) => {
      const files = [...event.clipboardData.files];
      this.#attachFiles(files.filter((file) => file.type.startsWith("image/")));
    };
  }

  get imageUrls() {
    return this.#imageUrls;
  }

  get isEmpty() {
    return !this.#box.value.trim() && !this.#imageUrls.length;
  }

  get question() {
    return questionOf(this.#box.value, this.#imageUrls);
  }

  set question(question) {
    const { text, imageUrls } = partsOf(question);
    setField(this.#box, text);
    this.#showImages(imageUrls);
  }

  clear() {
    this.question = questionOf("");
  }

  attach(imageUrls) {
    if (imageUrls.length) this.#showImages([...this.#imageUrls, ...imageUrls]);
  }

  #attachFiles(files) {
    for (const file of files) {
      const reader = new FileReader();
      reader.onload = () => this.attach([reader.result]);
      reader.readAsDataURL(file);
    }
  }

  #showImages(imageUrls) {
    this.#imageUrls = imageUrls;
    byId("attachments").replaceChildren(...imageUrls.map((url, at) => this.#removeButton(url, at)));
    this.#onImagesChanged();
  }

  #removeButton(url, at) {
    const button = element("button", { type: "button", title: "Remove", ariaLabel: "Remove this image" });
    button.append(thumbnail(url));
    button.onclick = () => this.#showImages(this.#imageUrls.filter((_, other) => other !== at));
    return button;
  }
}
