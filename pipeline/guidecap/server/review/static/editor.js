// The text areas of the current image's captions, and the list of its drafts.

import { createElement, getElement, setText } from "./dom.js";

const ORIGIN_LABELS = {
  dataset: "From the dataset",
  confirmed: "From the dataset, checked",
  written: "Written or corrected",
  edited: "Edited draft",
  accepted: "Accepted draft",
};

const normalizeText = (text) => text.normalize().trim().replace(/\s+/g, " ");

export class CaptionEditor {
  #item;
  #initialTexts = [];
  #activeIndex = 0; // the text area that an alternative replaces
  #renderedDraft;

  get #textAreas() {
    return [...getElement("editors").querySelectorAll("textarea")];
  }

  get #activeTextArea() {
    return this.#textAreas[this.#activeIndex] ?? this.#textAreas[0];
  }

  get texts() {
    return this.captions.map((caption) => caption.text);
  }

  /** Each text, with the draft that it was edited from, if any. */
  get captions() {
    const captions = this.#textAreas.map(({ value, draft }) => ({ text: normalizeText(value), draft }));
    return captions.filter((caption) => caption.text);
  }

  get isDirty() {
    return JSON.stringify(this.texts) !== JSON.stringify(this.#initialTexts);
  }

  /** Show the saved captions of `item`, or else its best draft. */
  reset(item) {
    this.#item = item;
    const draft = item.draft?.captions[0];
    this.setCaptions(item.captions.length ? item.captions : [{ text: draft ?? "", draft }]);
    this.#initialTexts = this.texts;
    this.#activeIndex = Math.max(0, this.texts.indexOf(item.suspicion?.caption));
    this.#renderLabels();
  }

  setCaptions(captions) {
    getElement("editors").replaceChildren();
    for (const { text, draft } of captions) this.#appendTextArea(text, draft);
    this.#renderLabels();
  }

  /** Apply a poll's version of the item. A draft never replaces text, or enters a focused text area. */
  update(item) {
    this.#item = item;
    const isUntouched = !this.texts.length && !this.isDirty && !this.#textAreas.includes(document.activeElement);
    if (isUntouched && item.draft) this.reset(item);
    else this.#renderLabels();
  }

  focus() {
    const textArea = this.#activeTextArea;
    textArea.focus();
    textArea.setSelectionRange(textArea.value.length, textArea.value.length);
  }

  addCaption() {
    this.#appendTextArea("").focus();
    this.#renderLabels();
  }

  selectAlternative(index) {
    const text = this.#item.draft?.captions[index];
    if (text === undefined) return;
    Object.assign(this.#activeTextArea, { value: text, draft: text });
    this.#renderLabels();
  }

  #appendTextArea(value, draft) {
    const index = this.#textAreas.length;
    const textArea = createElement("textarea", { value, draft, rows: 3, dir: "auto", placeholder: "Write a caption" });
    textArea.addEventListener("input", () => this.#renderLabels());
    textArea.addEventListener("focus", () => (this.#activeIndex = index));
    getElement("editors").append(createElement("label", { className: "editor" }, createElement("span"), textArea));
    return textArea;
  }

  #renderLabels() {
    const { captions, draft, suspicion } = this.#item;
    for (const textArea of this.#textAreas) {
      const text = normalizeText(textArea.value);
      const index = captions.findIndex((caption) => normalizeText(caption.text) === text);
      const unsavedLabel = draft?.captions.includes(text) ? "Draft" : text ? "Edited, not saved" : "Caption";
      const suffix = captions.length > 1 && text === suspicion?.caption ? ", least likely" : "";
      setText(textArea.previousSibling, index < 0 ? unsavedLabel : ORIGIN_LABELS[captions[index].origin] + suffix);
    }
    setText(getElement("save-label"), this.isDirty ? "Save" : captions.length ? "Keep" : "Accept");
    this.#renderAlternatives();
  }

  #renderAlternatives() {
    const { draft } = this.#item;
    const list = getElement("alternatives");
    if (JSON.stringify(draft) !== this.#renderedDraft) {
      this.#renderedDraft = JSON.stringify(draft);
      const confidence = draft?.confidence == null ? "" : ` · confidence ${Math.round(100 * draft.confidence)}%`;
      setText(getElement("draft-heading"), draft ? `Drafts by ${draft.model_name}${confidence}` : "No draft yet");
      list.replaceChildren(...(draft?.captions ?? []).map((text, index) => this.#createAlternative(text, index)));
    }
    const { texts } = this;
    list.querySelectorAll("button").forEach((button, index) => {
      button.ariaPressed = texts.includes(draft.captions[index]);
    });
  }

  #createAlternative(text, index) {
    const content = [createElement("kbd", {}, `${index + 1}`), createElement("bdi", {}, text)];
    const button = createElement("button", { onclick: () => this.selectAlternative(index) }, ...content);
    return createElement("li", {}, button);
  }
}
