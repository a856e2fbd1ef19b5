// Text reaches the page only as text nodes, so markup in a caption or a file name is never parsed.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Assigning the same text again would clear the user's selection at every poll. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
