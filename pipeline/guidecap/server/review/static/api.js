// Requests to the server. The token is in the URL's fragment, which a browser never sends by itself.

const MAX_CACHED_IMAGE_COUNT = 16;
const RESTART_HINT = "Open the URL that `guidecap review` prints in this tab; unsaved text stays.";
const imagePromises = new Map(); // by SHA-256, least recently used first

export class ApiError extends Error {
  constructor(message, statusCode) {
    super(message);
    this.statusCode = statusCode;
  }
}

async function sendRequest(path, options = {}) {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new ApiError(`The server does not respond. ${RESTART_HINT}`);
  });
  if (response.status === 401) throw new ApiError(`The token is missing or incorrect. ${RESTART_HINT}`, 401);
  if (!response.ok) throw new ApiError((await response.json()).error.message, response.status);
  return response;
}

export async function postJson(path, body) {
  const response = await sendRequest(path, { method: "POST", body: JSON.stringify(body) });
  return response.json();
}

/** Resolve to a decoded image element, so that showing it takes one frame. */
export function loadImage(sha256) {
  const promise = imagePromises.get(sha256) ?? fetchImage(sha256);
  imagePromises.delete(sha256);
  imagePromises.set(sha256, promise);
  promise.catch(() => imagePromises.delete(sha256));
  if (imagePromises.size > MAX_CACHED_IMAGE_COUNT) imagePromises.delete(imagePromises.keys().next().value);
  return promise;
}

async function fetchImage(sha256) {
  const response = await sendRequest(`images/${sha256}`);
  const image = new Image();
  image.src = URL.createObjectURL(await response.blob());
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  return image;
}
