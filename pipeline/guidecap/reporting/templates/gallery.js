// The gallery filters and sorts all cards as data, and creates elements only as the user scrolls to them.
// User text enters the DOM only through textContent and text nodes. This file is appended to search.js.

const CARDS_PER_BATCH = 24;
const VISIBLE_RETRIEVED_COUNT = 3;
const MAX_LISTED_WORDS = 5;
const MAX_OVERLAY_OPACITY = 0.85; // where the attention weight is 0

const getElement = (id) => document.getElementById(id);
const cards = JSON.parse(getElement("card-data").textContent);
const cardGrid = getElement("cards");
const controlForm = getElement("controls");
const moreButton = getElement("show-more");
const clearKeywordButton = getElement("clear-keyword");
const viewer = getElement("viewer");
const metricLabel = cardGrid.dataset.metric;
const scoreIsGain = cardGrid.dataset.scoreType === "gain";
const keywordFilters = [...document.querySelectorAll(".keyword-filter")]; // one per outcome, such as "missed"
// The ids of the controls are the URL parameter names, and the keys of the next two objects are their values.
const controls = [...["words", "field", "order"].map(getElement), ...keywordFilters];

const FIELD_GETTERS = {
  captions: (card) => card.captions.map(([text]) => text),
  references: (card) => card.references,
  retrieved: (card) => card.retrieved,
};
for (const runIndex of cards[0].captions.keys()) {
  FIELD_GETTERS[`captions-${runIndex + 1}`] = (card) => [card.captions[runIndex][0]];
}
const collator = new Intl.Collator("en", { numeric: true });
const COMPARATORS = {
  rising: (left, right) => getCardScore(left) - getCardScore(right),
  falling: (left, right) => getCardScore(right) - getCardScore(left),
  doubtful: (left, right) => left.confidence - right.confidence,
  confident: (left, right) => right.confidence - left.confidence,
  id: (left, right) => collator.compare(left.id, right.id),
};

const searchIndexes = {}; // by field, each built on first use
let matchingCards = [];
let activeSearch = null;
let selectedRunIndex = -1; // of the run whose captions are searched
let viewerIndex = -1; // in `matchingCards`

/** Return the score that the gallery shows and sorts by: on a leaderboard, that of the selected run, if any. */
function getCardScore(card) {
  return scoreIsGain || selectedRunIndex < 0 ? card.score : card.captions[selectedRunIndex][1];
}

function searchTexts(query, field) {
  if (!query.trim()) return { cards, description: "" };
  const index = (searchIndexes[field] ??= new SearchIndex(cards, FIELD_GETTERS[field]));
  const terms = index.parseQuery(query);
  const labels = new Set(terms.flatMap((term) => term.labels));
  const skippedWords = new Set(terms.flatMap((term) => term.skippedWords).filter((word) => !labels.has(word)));
  const skippedText = skippedWords.size ? `; not ${formatWordList([...skippedWords])}` : "";
  return {
    field,
    cards: cards.filter((card) => index.hasAllTerms(card, terms)),
    findRanges: (text) => findTermRanges(text, terms),
    description: labels.size ? `matched ${formatWordList([...labels])}${skippedText}` : "",
  };
}

/** Match the card whose id is `query`, or else the ids that contain each of its space-separated parts. */
function searchIds(query) {
  const normalizedQuery = normalizeText(query).replace(new RegExp(`[${QUOTES}]`, "gu"), "").trim();
  const substrings = normalizedQuery.split(/\s+/);
  const exactMatches = cards.filter((card) => normalizeText(card.id) === normalizedQuery);
  const containsAll = (card) => substrings.every((substring) => normalizeText(card.id).includes(substring));
  return {
    field: "id",
    cards: exactMatches.length ? exactMatches : cards.filter(containsAll),
    findRanges: (text) => findSubstringRanges(text, substrings),
    description: normalizedQuery ? "matched image ids" : "",
  };
}

/** Search `field`. A query that matches no text and resembles a file name or a number is retried on the ids. */
function searchCards(query, field) {
  if (field === "id") return searchIds(query);
  const textSearch = searchTexts(query, field);
  return !textSearch.cards.length && /[\d_/]|\.\w/.test(query) ? searchIds(query) : textSearch;
}

function updateGallery() {
  const field = getElement("field").value;
  selectedRunIndex = Number(field.match(/^captions-(\d+)$/)?.[1] ?? 0) - 1;
  activeSearch = searchCards(getElement("words").value, field);
  const activeFilters = keywordFilters.filter((filter) => filter.value);
  matchingCards = activeSearch.cards
    .filter((card) => activeFilters.every((filter) => card.keywords?.[filter.id]?.includes(filter.value)))
    .sort(COMPARATORS[getElement("order").value]);

  clearKeywordButton.hidden = !activeFilters.length;
  clearKeywordButton.textContent = `${activeFilters.map((filter) => `${filter.id}: ${filter.value}`).join(", ")} ×`;
  getElement("match-summary").value = formatMatchSummary();
  updateRunMeans();
  cardGrid.replaceChildren();
  appendCardBatch();
  const gallery = getElement("gallery");
  if (gallery.getBoundingClientRect().top < 0) gallery.scrollIntoView();
}

function computeMeanScore(getScore) {
  return matchingCards.reduce((sum, card) => sum + getScore(card), 0) / matchingCards.length;
}

function formatMatchSummary() {
  if (!matchingCards.length) return "No image matches";
  const matchCount = matchingCards.length.toLocaleString("en");
  const totalCount = cards.length.toLocaleString("en");
  const countText = matchCount === totalCount ? totalCount : `${matchCount} of ${totalCount}`;
  const segments = [`${countText} images`, `mean ${formatScore(computeMeanScore(getCardScore))}`, activeSearch.description];
  return segments.filter(Boolean).join(" · ");
}

/** On a page of several runs, list each run's mean score on the matching cards, best first. */
function updateRunMeans() {
  const list = getElement("run-means");
  if (!list) return;
  list.parentElement.hidden = !matchingCards.length;
  const entries = [...list.children].map((item) => ({
    item,
    meanScore: computeMeanScore((card) => card.captions[item.dataset.runIndex][1]),
  }));
  entries.sort((left, right) => right.meanScore - left.meanScore || left.item.dataset.runIndex - right.item.dataset.runIndex);
  for (const { item, meanScore } of entries) {
    item.querySelector("b").textContent = meanScore.toFixed(1);
    list.append(item);
  }
}

function formatWordList(words) {
  const omittedCount = words.length - MAX_LISTED_WORDS;
  return words.slice(0, MAX_LISTED_WORDS).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
}

function formatScore(score) {
  if (scoreIsGain) return `gain ${score > 0 ? "+" : ""}${score.toFixed(1)}`;
  return `${metricLabel} ${score.toFixed(1)}${selectedRunIndex < 0 ? "" : ` for run ${selectedRunIndex + 1}`}`;
}

/** Store the controls in the URL fragment, so that a reload, a bookmark or a link shows the same images. */
function saveControlsToUrl() {
  const changedControls = controls.filter((control) => control.value !== getDefaultValue(control));
  const parameters = new URLSearchParams(changedControls.map((control) => [control.id, control.value]));
  history.replaceState(null, "", `#${parameters}`);
}

function loadControlsFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    control.value = parameters.get(control.id) ?? "";
    control.value ||= getDefaultValue(control); // a select is empty after the assignment of an unknown value
  }
  updateGallery();
}

function getDefaultValue(control) {
  return control.options?.[0].value ?? "";
}

function appendCardBatch() {
  const start = cardGrid.childElementCount;
  const end = start + CARDS_PER_BATCH;
  cardGrid.append(...matchingCards.slice(start, end).map(createCardElement));
  moreButton.hidden = end >= matchingCards.length;
  // Observing again triggers another callback if the button is still in the viewport.
  scrollObserver.unobserve(moreButton);
  scrollObserver.observe(moreButton);
}

function createCardElement(card) {
  const article = getElement("card-template").content.firstElementChild.cloneNode(true);
  const selectElement = (selector) => article.querySelector(selector);
  const selectElements = (selector) => article.querySelectorAll(selector);

  const image = selectElement("img");
  if (card.thumbnail) Object.assign(image, { src: card.thumbnail, alt: `Image ${card.id}` });
  else selectElement(".thumbnail").remove();
  selectElement(".thumbnail")?.addEventListener("click", () => showInViewer(matchingCards.indexOf(card)));
  appendHighlightedText(selectElement(".image-id"), card.id, "id");
  selectElement(".copy").onclick = ({ target }) => copyText(selectElement(".image-id"), target);
  const scoreElement = selectElement(".card-score");
  scoreElement.textContent = formatScore(getCardScore(card));
  if (scoreIsGain && card.score) scoreElement.classList.add(card.score > 0 ? "better" : "worse");

  if (card.attentionMaps?.length) {
    appendAttentionWords(selectElement(".caption"), card.attentionMaps, image);
  } else {
    for (const [runIndex, element] of selectElements(".caption").entries()) {
      appendHighlightedText(element, card.captions[runIndex][0], "captions", `captions-${runIndex + 1}`);
    }
  }
  for (const [runIndex, element] of selectElements(".caption-score").entries()) {
    element.textContent = `${metricLabel} ${card.captions[runIndex][1].toFixed(1)}`;
  }
  selectElement(".confidence")?.append(`confidence ${card.confidence.toFixed(2)}`);
  const keywordErrors = ["missed", "invented"]
    .filter((outcome) => card.keywords?.[outcome])
    .map((outcome) => `${outcome}: ${formatWordList(card.keywords[outcome])}`);
  Object.assign(selectElement(".keyword-errors"), { textContent: keywordErrors.join(" · "), hidden: !keywordErrors.length });
  appendListItems(selectElement(".references"), card.references, "references");

  if (selectElement(".retrieved")) {
    const [visibleList, collapsedList] = selectElements(".retrieved");
    appendListItems(visibleList, card.retrieved.slice(0, VISIBLE_RETRIEVED_COUNT), "retrieved");
    appendListItems(collapsedList, card.retrieved.slice(VISIBLE_RETRIEVED_COUNT), "retrieved");
    selectElement("summary").textContent = `${collapsedList.childElementCount} more`;
    const details = selectElement("details");
    details.hidden = !collapsedList.childElementCount;
    details.open = !visibleList.querySelector("mark") && Boolean(collapsedList.querySelector("mark"));
  }
  return article;
}

function appendListItems(list, texts, field) {
  for (const text of texts) {
    const item = list.appendChild(document.createElement("li"));
    item.dir = "auto";
    appendHighlightedText(item, text, field);
  }
}

/** Return the ranges of `text` that match the query, or none unless the searched field is one of `fields`. */
function findHighlightRanges(text, ...fields) {
  return fields.includes(activeSearch.field) ? activeSearch.findRanges(text) : [];
}

function appendHighlightedText(element, text, ...fields) {
  appendMarkedText(element, text, findHighlightRanges(text, ...fields));
}

/** Append `text` to `element`, with a mark for each of `ranges`. They may overlap, or extend beyond `text`. */
function appendMarkedText(element, text, ranges) {
  let offset = 0;
  for (const [start, end] of ranges.toSorted(([left], [right]) => left - right)) {
    const markStart = Math.max(start, offset);
    const markEnd = Math.min(end, text.length);
    if (markStart >= markEnd) continue;
    element.append(text.slice(offset, markStart));
    element.appendChild(document.createElement("mark")).textContent = text.slice(markStart, markEnd);
    offset = markEnd;
  }
  element.append(text.slice(offset));
}

/** Copy the text of `element`. `navigator.clipboard` is undefined on a page that is served over plain HTTP. */
function copyText(element, button) {
  getSelection().selectAllChildren(element);
  if (!document.execCommand("copy")) return;
  button.textContent = "Copied";
  button.onblur = () => (button.textContent = "Copy id");
}

/** Show `matchingCards[index]` in the modal viewer, with a large image. */
function showInViewer(index) {
  if (!matchingCards[index]) return;
  viewerIndex = index;
  const article = createCardElement(matchingCards[index]);
  article.querySelector(".thumbnail")?.setAttribute("disabled", "");
  getElement("viewer-card").replaceChildren(article);
  getElement("viewer-position").value = `${index + 1} of ${matchingCards.length.toLocaleString("en")}`;
  if (!viewer.open) viewer.showModal();
  if (!viewer.contains(document.activeElement)) getElement("viewer-close").focus();
}

/** Empty the viewer, and focus the image that it last showed. */
function restoreGalleryFocus() {
  if (viewer.open) return; // the close event is asynchronous
  getElement("viewer-card").replaceChildren();
  while (cardGrid.childElementCount <= viewerIndex && !moreButton.hidden) appendCardBatch();
  cardGrid.children[viewerIndex]?.querySelector(".thumbnail")?.focus();
}

/** Append the words of a caption. Each shows its attention map over `image` on hover or focus. */
function appendAttentionWords(caption, attentionMaps, image) {
  const overlay = document.createElement("canvas");
  const ranges = findHighlightRanges(attentionMaps.map(([text]) => text).join(""), "captions");
  let offset = 0;
  for (const [text, encodedWeights] of attentionMaps) {
    if (text.startsWith(" ")) caption.append(" ");
    const word = caption.appendChild(document.createElement("span"));
    word.className = "word";
    const wordOffset = offset + text.indexOf(text.trim());
    appendMarkedText(word, text.trim(), ranges.map((range) => range.map((bound) => bound - wordOffset)));
    offset += text.length;
    word.tabIndex = word.previousElementSibling ? -1 : 0; // one tab stop per caption; arrow keys move within it
    word.onpointerenter = word.onfocus = () => image.after(drawAttentionOverlay(overlay, encodedWeights, image));
    word.onpointerleave = word.onblur = () => overlay.remove();
  }
  caption.onkeydown = ({ key, target }) => {
    const isRightToLeft = caption.matches(":dir(rtl)");
    if (key === (isRightToLeft ? "ArrowRight" : "ArrowLeft")) target.previousElementSibling?.focus();
    if (key === (isRightToLeft ? "ArrowLeft" : "ArrowRight")) target.nextElementSibling?.focus();
  };
}

/** Fill `overlay` with black whose opacity decreases with the weight. The square grid spans the whole image. */
function drawAttentionOverlay(overlay, encodedWeights, image) {
  const weights = atob(encodedWeights);
  const gridSide = Math.sqrt(weights.length);
  const pixels = new ImageData(gridSide, gridSide);
  for (let index = 0; index < weights.length; index++) {
    pixels.data[4 * index + 3] = MAX_OVERLAY_OPACITY * (255 - weights.charCodeAt(index));
  }
  const gridCanvas = new OffscreenCanvas(gridSide, gridSide);
  gridCanvas.getContext("2d").putImageData(pixels, 0, 0);
  overlay.width = image.naturalWidth;
  overlay.height = image.naturalHeight;
  overlay.getContext("2d").drawImage(gridCanvas, 0, 0, overlay.width, overlay.height);
  return overlay;
}

const scrollObserver = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && appendCardBatch(), {
  rootMargin: "800px",
});
moreButton.addEventListener("click", appendCardBatch);
controlForm.addEventListener("input", updateGallery);
controlForm.addEventListener("input", saveControlsToUrl);
controlForm.addEventListener("submit", (event) => event.preventDefault());
clearKeywordButton.onclick = () => {
  for (const filter of keywordFilters) filter.value = "";
  controlForm.dispatchEvent(new Event("input"));
  getElement("order").focus();
};
// A link in the keyword table sets the URL fragment, which names no element to scroll to.
getElement("keywords")?.addEventListener("click", ({ target }) => {
  if (!target.matches("a")) return;
  getElement("gallery").scrollIntoView();
  getElement("gallery").focus({ preventScroll: true });
});
getElement("viewer-previous").onclick = () => showInViewer(viewerIndex - 1);
getElement("viewer-next").onclick = () => showInViewer(viewerIndex + 1);
getElement("viewer-close").onclick = () => viewer.close();
viewer.onclose = restoreGalleryFocus;
viewer.onclick = ({ target }) => {
  if (target === viewer) viewer.close(); // the dialog has no padding, so the click is on its backdrop
};
viewer.onkeydown = ({ key, target }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && !target.matches(".word")) showInViewer(viewerIndex + step);
};
addEventListener("hashchange", loadControlsFromUrl);
// The scroll margin keeps a focused element below the sticky controls, whose height changes when they wrap.
new ResizeObserver(() => cardGrid.style.setProperty("--controls-height", `${controlForm.offsetHeight}px`)).observe(controlForm);
loadControlsFromUrl();
