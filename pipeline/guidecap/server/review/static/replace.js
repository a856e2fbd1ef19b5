// The search and replace dialog. The server applies only the changes that were previewed.

import { postJson } from "./api.js";
import { createElement, formatCount, getElement } from "./dom.js";

const PREVIEW_DELAY_MS = 150;

export class ReplaceDialog {
  #dialog = getElement("replace");
  #form = this.#dialog.querySelector("form");
  #previewedRequest = null;
  #timeoutId;
  #inputVersion = 0;

  /** `onReplaced` receives the id for undo and a description of the change. */
  constructor(onReplaced) {
    this.#form.addEventListener("input", () => this.#schedulePreview());
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#applyReplacement(onReplaced);
    });
    getElement("replace-cancel").addEventListener("click", () => this.#dialog.close());
  }

  get isOpen() {
    return this.#dialog.open;
  }

  open() {
    this.#dialog.showModal();
    this.#schedulePreview();
  }

  #setPreviewedRequest(request) {
    this.#previewedRequest = request;
    getElement("replace-apply").disabled = !request;
  }

  #schedulePreview(notice = "") {
    this.#setPreviewedRequest(null);
    const version = ++this.#inputVersion;
    clearTimeout(this.#timeoutId);
    this.#timeoutId = setTimeout(() => this.#loadPreview(version, notice), PREVIEW_DELAY_MS);
  }

  async #loadPreview(version, notice) {
    const { search, replacement, whole_words, match_case } = this.#form.elements;
    const rule = {
      search: search.value,
      replacement: replacement.value,
      whole_words: whole_words.checked,
      match_case: match_case.checked,
    };
    let preview = { caption_count: 0, examples: [] };
    let summary = "Drafts that you have not accepted are not changed.";
    try {
      if (rule.search) {
        preview = await postJson("replace/preview", rule);
        summary = `${formatCount(preview.caption_count, "caption")} will change.`;
        if (preview.examples.length < preview.caption_count) summary += ` These are the first ${preview.examples.length}.`;
      }
    } catch (error) {
      summary = error.message;
    }
    if (version !== this.#inputVersion) return;
    getElement("replace-summary").textContent = `${notice} ${summary}`.trim();
    getElement("replace-preview").replaceChildren(...preview.examples.map((example) => createRow(example, rule)));
    this.#setPreviewedRequest(preview.caption_count ? { rule, digest: preview.digest } : null);
  }

  async #applyReplacement(onReplaced) {
    const request = this.#previewedRequest;
    if (!request) return;
    this.#setPreviewedRequest(null);
    try {
      const result = await postJson("replace", request);
      this.#dialog.close();
      document.activeElement.blur();
      onReplaced(result.change_id, `the replacement in ${formatCount(result.caption_count, "caption")}`);
    } catch (error) {
      this.#schedulePreview(error.message);
    }
  }
}

/** The odd elements of `segments` are the matches. */
function createRow({ name, segments }, { replacement }) {
  const nodes = segments.flatMap((text, index) =>
    index % 2 ? [createElement("del", {}, text), createElement("ins", {}, replacement)] : [text],
  );
  return createElement("li", {}, createElement("bdi", { className: "note" }, name), createElement("bdi", {}, ...nodes));
}
