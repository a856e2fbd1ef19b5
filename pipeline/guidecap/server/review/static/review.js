// The review loop: the current image, the actions and their keys.

import { loadImage, postJson } from "./api.js";
import { createElement, formatCount, getElement, setText } from "./dom.js";
import { CaptionEditor } from "./editor.js";
import { ReplaceDialog } from "./replace.js";

const POLL_INTERVAL_MS = 700;
const SEARCH_DELAY_MS = 200;
const CONFLICT_STATUS = 409;
const ACTION_BY_KEY = {
  enter: "saveCaptions",
  e: "focusEditor",
  n: "addEditor",
  s: "skipImage",
  arrowright: "skipImage",
  b: "showPreviousImage",
  arrowleft: "showPreviousImage",
  u: "undoChange",
  r: "openReplaceDialog",
  "/": "focusSearch",
  escape: "discardEdit",
};

const editor = new CaptionEditor();
const replaceDialog = new ReplaceDialog((changeId, description) =>
  runExclusively(async () => {
    recordChange({ changeId, description });
    await showImage(currentItem?.sha256);
  }),
);
const undoStack = [];
const visitedHashes = [];
let queue = null; // until the first response selects one
let query = "";
let currentItem = null; // its revision is the one that the editor's text is based on
let conflictingItem = null; // a newer version of `currentItem`
let isImagePending = false;
let isBusy = false;
let actionCount = 0; // a poll that overlaps an action is obsolete
let searchTimeoutId;

const actions = {
  async saveCaptions() {
    if (!currentItem) return;
    if (conflictingItem) throw new Error("Choose which version to keep.");
    if (!editor.texts.length) throw new Error("Write a caption first, or skip this image.");
    if (isImagePending && !editor.isDirty) throw new Error("The image has not been shown yet.");
    const { sha256, revision, name } = currentItem;
    showMessage("Saving…");
    try {
      const result = await postJson("save", { ...describeView(sha256), revision, captions: editor.captions });
      recordChange({ changeId: result.change_id, description: name, sha256 });
      showNextImage(result.view);
    } catch (error) {
      if (error.statusCode === CONFLICT_STATUS) showConflict((await fetchView(sha256)).current);
      throw new Error(`Not saved. ${error.message}`);
    }
  },

  async skipImage() {
    if (!currentItem) return;
    requireSavedEdit();
    showNextImage(await postJson("skip", describeView(currentItem.sha256)));
  },

  async showPreviousImage() {
    requireSavedEdit();
    if (visitedHashes.length) await showImage(visitedHashes.pop());
  },

  async undoChange() {
    requireSavedEdit();
    const change = undoStack.at(-1);
    if (!change) throw new Error("There is nothing to undo in this tab.");
    try {
      await postJson("undo", { change_id: change.changeId });
    } catch (error) {
      if (error.statusCode === CONFLICT_STATUS) undoStack.pop();
      throw new Error(`Not undone. ${error.message}`);
    }
    undoStack.pop();
    showMessage(`Undid ${change.description}`, "success");
    await showImage(change.sha256 ?? currentItem?.sha256);
  },

  async selectQueue(name, searchText = "") {
    requireSavedEdit();
    queue = name;
    query = searchText;
    if (!searchText) getElement("query").value = "";
    showNextImage(await fetchView());
  },

  async overwriteSavedVersion() {
    currentItem = conflictingItem;
    showConflict(null);
    await actions.saveCaptions();
  },

  async keepBothVersions() {
    editor.setCaptions([...conflictingItem.captions, ...editor.captions]);
    await actions.overwriteSavedVersion();
  },

  discardEdit() {
    showItem(conflictingItem ?? currentItem);
    showMessage("");
  },

  openReplaceDialog() {
    requireSavedEdit();
    replaceDialog.open();
  },

  focusEditor: () => currentItem && editor.focus(),
  addEditor: () => currentItem && editor.addCaption(),
  focusSearch: () => getElement("query").select(),
};

/** Input during a request is dropped: a second Enter would otherwise accept an image that was never seen. */
async function runExclusively(action) {
  if (isBusy) return;
  isBusy = true;
  actionCount += 1;
  try {
    const promise = action();
    // Text typed during the request would be neither saved nor kept.
    if (promise instanceof Promise) getElement("editors").inert = true;
    await promise;
  } catch (error) {
    showMessage(error.message, "error");
  } finally {
    getElement("editors").inert = false;
    isBusy = false;
  }
}

function requireSavedEdit() {
  if (currentItem && editor.isDirty) throw new Error("This edit is not saved. Enter saves it, and Esc discards it.");
}

function recordChange(change) {
  undoStack.push(change);
  showMessage(`Saved ${change.description}`, "success");
}

const describeView = (sha256) => ({ queue, query, sha256 });
const fetchView = (sha256) => postJson("view", describeView(sha256));

async function showImage(sha256) {
  const view = await fetchView(sha256);
  showItem(view.current ?? view.upcoming[0]);
  renderView(view);
}

function showNextImage(view) {
  if (currentItem) visitedHashes.push(currentItem.sha256);
  showItem(view.upcoming[0]);
  renderView(view);
}

function showItem(item) {
  const isSameImage = item?.sha256 === currentItem?.sha256;
  currentItem = item ?? null;
  showConflict(null);
  getElement("review").hidden = !item;
  getElement("empty").hidden = Boolean(item);
  if (!item) return;
  editor.reset(item);
  renderDetails(item);
  if (!isSameImage) renderImage(item.sha256);
}

function showConflict(item) {
  conflictingItem = item;
  getElement("conflict").hidden = !item;
  if (!item) return;
  const texts = item.captions.length ? item.captions.map((caption) => caption.text) : ["(no caption)"];
  getElement("conflict-captions").replaceChildren(...texts.map((text) => createElement("li", { dir: "auto" }, text)));
}

function showMessage(text, className = "") {
  Object.assign(getElement("message"), { textContent: text, className });
}

function renderDetails({ name, split, is_reviewed, suspicion }) {
  setText(getElement("name"), name);
  setText(getElement("split"), split ?? "");
  getElement("reviewed").hidden = !is_reviewed;
  const wordLists = { "Unlikely here": suspicion?.unlikely_words, "Likely, but absent": suspicion?.missing_words };
  const sentences = Object.entries(wordLists).filter(([, words]) => words?.length);
  setText(getElement("reason"), sentences.map(([label, words]) => `${label}: ${words.join(", ")}.`).join(" "));
}

async function renderImage(sha256) {
  isImagePending = true;
  getElement("image").hidden = true;
  getElement("image-error").hidden = true;
  const result = await loadImage(sha256).catch((error) => error);
  if (currentItem?.sha256 !== sha256) return;
  if (result instanceof Error) {
    Object.assign(getElement("image-error"), { textContent: result.message, hidden: false });
  } else {
    const { id, alt } = getElement("image");
    getElement("image").replaceWith(Object.assign(result, { id, alt, hidden: false }));
    isImagePending = false;
  }
}

function renderView(view) {
  queue = view.queue;
  for (const button of document.querySelectorAll("[data-queue]")) {
    button.ariaCurrent = button.dataset.queue === queue;
    setText(button.querySelector("b"), view.counts[button.dataset.queue].toLocaleString("en"));
  }
  const progressTexts = [
    view.activity,
    view.missing_reference_count && `Write or edit ${view.missing_reference_count} more before training`,
    `${view.reviewed_count.toLocaleString("en")} reviewed`,
  ];
  setText(getElement("progress"), progressTexts.filter(Boolean).join(" · "));
  getElement("progress").classList.toggle("error", view.has_failed);
  setText(getElement("empty"), describeEmptyQueue(view));
  for (const item of view.upcoming) loadImage(item.sha256).catch(() => {}); // `renderImage` reports the error
}

function describeEmptyQueue({ counts, skipped_count }) {
  if (queue === "all") return query ? "No other name or caption matches." : "There are no other images.";
  if (counts[queue] > skipped_count) return `Ranking the captions of ${formatCount(counts[queue], "image")}…`;
  const skippedText = skipped_count ? ` You skipped ${formatCount(skipped_count, "image")}, which you can find under All.` : "";
  return `This queue is empty.${skippedText} Run \`dvc repro\` to train on your corrections.`;
}

/** Fetch new drafts, the new order and other tabs' edits. */
async function pollServer() {
  const initialActionCount = actionCount;
  try {
    const view = isBusy ? null : await fetchView(currentItem?.sha256);
    if (view && initialActionCount === actionCount) applyPolledView(view);
    setText(getElement("connection"), "");
  } catch (error) {
    setText(getElement("connection"), error.message);
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

function applyPolledView(view) {
  const item = view.current;
  if (!currentItem) {
    showItem(view.upcoming[0]);
  } else if (item.revision === currentItem.revision) {
    editor.update(item);
    renderDetails(item);
  } else if (!editor.isDirty) {
    showItem(item);
    showMessage(`${item.name} was changed elsewhere.`);
  } else if (item.revision !== conflictingItem?.revision) {
    showConflict(item);
  }
  renderView(view);
}

document.addEventListener("keydown", (event) => {
  if (replaceDialog.isOpen || event.isComposing || event.keyCode === 229) return; // 229: Safari's input methods
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  let actionName = hasModifier ? key === "z" && !event.shiftKey && "undoChange" : ACTION_BY_KEY[key];
  if (event.target.matches("textarea, input")) {
    const shouldSave = key === "enter" && event.target.matches("textarea");
    if (key === "enter" || key === "escape") event.target.blur();
    actionName = shouldSave && "saveCaptions";
  } else if (key === "enter" && event.target.matches("button")) {
    return; // activates the button
  } else if (/^[1-9]$/.test(key) && !hasModifier && currentItem && !isBusy) {
    editor.selectAlternative(key - 1);
  }
  if (!actionName) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) runExclusively(actions[actionName]);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button || replaceDialog.isOpen) return;
  button.blur(); // Enter must save, not repeat the click
  if (button.dataset.queue) runExclusively(() => actions.selectQueue(button.dataset.queue));
  if (button.dataset.action) runExclusively(actions[button.dataset.action]);
});

getElement("query").addEventListener("input", function scheduleSearch() {
  clearTimeout(searchTimeoutId);
  const runSearch = () => runExclusively(() => actions.selectQueue("all", getElement("query").value));
  searchTimeoutId = setTimeout(() => (isBusy ? scheduleSearch() : runSearch()), SEARCH_DELAY_MS);
});

addEventListener("beforeunload", (event) => {
  if (currentItem && editor.isDirty) event.preventDefault();
});

pollServer();
