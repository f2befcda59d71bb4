/**
 * @file Authenticated HTTP client. Requests wait for the API key, and errors have a `code` and a `message`.
 */
import { apiKey, handleRejectedKey } from "./api-key.js";

const OFFLINE_ERROR = {
  code: "offline",
  message: "The service does not answer. Check your connection, and that it is running.",
};

/** Return the error for a response with HTTP `status` that came from a proxy instead of the service. */
function createProxyError(status) {
  if (status === 413)
    return {
      code: "too_large",
      message: "A proxy in front of the service refuses a file this large. Ask its operator.",
    };
  if (status >= 502 && status <= 504)
    return { code: "unavailable", message: "A proxy in front of the service cannot reach it." };
  return {
    code: "proxy",
    message: `Something in front of the service answered in its place (status ${status}). Reload the page.`,
  };
}

/**
 * Send one request and resolve to the completed XMLHttpRequest, which unlike `fetch` reports upload progress.
 * Reject with `OFFLINE_ERROR` on a network error or if `signal` aborts the transfer.
 */
function sendXhr(method, path, bearerToken, { body, json, headers = {}, onUploadProgress, signal }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    xhr.open(method, path);
    xhr.responseType = "blob";
    xhr.setRequestHeader("Authorization", `Bearer ${bearerToken}`);
    if (json) xhr.setRequestHeader("Content-Type", "application/json");
    for (const [name, value] of Object.entries(headers)) xhr.setRequestHeader(name, value);
    if (onUploadProgress) xhr.upload.onprogress = (event) => onUploadProgress(event.loaded / event.total);
    signal?.addEventListener("abort", () => xhr.abort());
    xhr.onerror = xhr.onabort = () => reject(OFFLINE_ERROR);
    xhr.onload = () => resolve(xhr);
    xhr.send(json ? JSON.stringify(json) : body);
  });
}

/**
 * Send a request to `path` and return its parsed JSON body, or a Blob if `options.type` is "blob".
 * A 401 response reloads the page to prompt for a key. Other failures throw `{ code, message }`.
 */
export async function sendRequest(method, path, options = {}) {
  const { status, response } = await sendXhr(method, path, await apiKey, options);
  if (status === 401) return handleRejectedKey();
  if (status === 204 || (status < 300 && options.type === "blob")) return response;
  const responseBody = await response
    ?.text()
    .then(JSON.parse)
    .catch(() => null);
  if (responseBody && status < 300) return responseBody;
  throw responseBody?.error?.message ? responseBody.error : createProxyError(status);
}

/** Return null if `error.code` is "not_found", and rethrow `error` otherwise. Pass it to `Promise.catch`. */
export function ignoreNotFound(error) {
  if (error.code !== "not_found") throw error;
  return null;
}
