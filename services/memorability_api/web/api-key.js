/**
 * @file Manages this tab's API key, which is read from a `#key=KEY` URL fragment or from the sign-in form.
 */
import { createButton, createElement } from "./dom.js";

/**
 * Store `key` (or none, if it is null) and reload the page. Return a promise that never settles.
 * Only a reload reliably clears the previous key's data and aborts its pending requests. `wasRejected` makes
 * the sign-in form report that the service rejected the previous key.
 */
function reloadWithKey(key, wasRejected = false) {
  sessionStorage.clear();
  if (key) sessionStorage.apiKey = key;
  if (wasRejected) sessionStorage.keyRefused = true;
  document.body.hidden = true;
  location.reload();
  return new Promise(() => {});
}

/** Return whether `reloadWithKey` has started a reload. */
export const isChangingKey = () => document.body.hidden;
export const handleRejectedKey = () => reloadWithKey(null, true);

/** Return `text` trimmed and limited to printable ASCII, or "?" if nothing remains. */
const sanitizeKey = (text) => text.replace(/[^ -~]/g, "").trim() || "?";

/**
 * Return the key in the URL fragment, or null if there is none. Remove it from the URL, so that copied links
 * and bookmarks do not contain it.
 */
function extractKeyFromUrl() {
  if (!location.hash.startsWith("#key=")) return null;
  const [keyField, ...remainingFields] = location.hash.slice(1).split("&");
  history.replaceState(
    null,
    "",
    remainingFields.length ? `#${remainingFields.join("&")}` : location.pathname,
  );
  return sanitizeKey(new URLSearchParams(keyField).get("key"));
}

/** Show the sign-in form, and resolve to the submitted key. */
function promptForKey() {
  const input = createElement("input", {
    id: "key-text",
    type: "password",
    autocomplete: "off",
    required: true,
    attrs: { "aria-label": "API key" },
  });
  const form = createElement(
    "form",
    { id: "key", className: "card" },
    createElement(
      "h2",
      {},
      sessionStorage.keyRefused ? "That key was refused. Try again" : "This service needs its API key",
    ),
    createElement(
      "p",
      { className: "soft" },
      "Open the link that ",
      createElement("code", {}, "serve"),
      " printed, or enter a key from the operator. It is kept in this tab only.",
    ),
    createElement(
      "div",
      { className: "line" },
      input,
      createElement("button", { className: "primary" }, "Use key"),
    ),
  );
  document.querySelector("main").hidden = true;
  document.querySelector("header").after(form);
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      form.remove();
      document.querySelector("main").hidden = false;
      resolve(sanitizeKey(input.value));
    };
  });
}

const signOutListeners = [];

/** Register `listener` to run before sign-out. It cancels the sign-out by returning false. */
export const addSignOutListener = (listener) => signOutListeners.push(listener);

/** Return the key from the URL, session storage or the sign-in form, and add the sign-out button. */
async function initializeApiKey() {
  const key = (sessionStorage.apiKey =
    extractKeyFromUrl() ?? sessionStorage.apiKey ?? (await promptForKey()));
  const signOut = () => signOutListeners.every((listener) => listener() !== false) && reloadWithKey(null);
  document.querySelector("header").append(createButton("Sign out", signOut, { id: "sign-out" }));
  return key;
}

/** A promise of the API key. */
export const apiKey = initializeApiKey();

addEventListener("hashchange", () => {
  const key = extractKeyFromUrl();
  if (key && key !== sessionStorage.apiKey) reloadWithKey(key);
});
// The back/forward cache may restore a page that was rendered with a previous key.
addEventListener(
  "pageshow",
  async ({ persisted }) =>
    persisted && (await apiKey) !== sessionStorage.apiKey && reloadWithKey(sessionStorage.apiKey),
);
