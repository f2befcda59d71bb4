/** @file The page's single state object. Views read it, and re-render after each `updateState` call. */
import { getElementById } from "./dom.js";

export const PAGE_SIZE = 50;
const DEFAULT_QUERY = { search: "", sort: "added", order: "descending", offset: 0 };
const stateListeners = [];

export const state = {
  query: DEFAULT_QUERY,
  openIds: [], // Entry ids. One opens a result, and several open a comparison.
  library: null, // The data source's response to `query`.
  detailsById: new Map(), // Maps each of `openIds` to `{ entry, result }`, or to null if it was deleted.
  comparison: null,
  selectedIds: new Set(),
  uploads: [],
  skippedCount: 0, // Reselected files that had already been uploaded.
  refreshError: null, // The error of the last refresh, if it failed.
  actionError: null, // The error of the last user action, if it failed.
};

const isVisible = (element) => element?.getClientRects().length > 0;
export const addStateListener = (listener) => stateListeners.push(listener);

/** Merge `changes` into `state`, and call every state listener. */
export function updateState(changes = {}) {
  const focusedElement = document.activeElement;
  Object.assign(state, changes);
  stateListeners.forEach((listener) => listener());
  // Restore focus if rendering replaced or removed the focused element.
  if (focusedElement !== document.body && !isVisible(focusedElement)) {
    [
      getElementById(focusedElement.id),
      ...document.querySelectorAll("#view h2, #library h2"),
      getElementById("files"),
    ]
      .find(isVisible)
      ?.focus({ preventScroll: true });
  }
}

/**
 * Return the `query` and `openIds` encoded in the URL fragment. The fragment holds only navigation state, so
 * going back in history cannot lose a result.
 */
export function parseLocationHash() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const query = Object.fromEntries(
    Object.entries(DEFAULT_QUERY).map(([name, defaultValue]) => [name, parameters.get(name) ?? defaultValue]),
  );
  return {
    query: { ...query, offset: Number(query.offset) || 0 },
    openIds: [...new Set(parameters.get("show")?.split(",").filter(Boolean))],
  };
}

/** Return the URL fragment for `openIds` and `query`, which default to the current state. */
export function buildLocationHash({ openIds = state.openIds, query = state.query }) {
  const nonDefaultParameters = Object.entries(query).filter(([name, value]) => value !== DEFAULT_QUERY[name]);
  return `#${new URLSearchParams(openIds.length ? [["show", openIds], ...nonDefaultParameters] : nonDefaultParameters)}`.replaceAll(
    "%2C",
    ",",
  );
}

/** Navigate to the result or comparison of the entries in `openIds`. */
export const openEntries = (openIds) => (location.hash = buildLocationHash({ openIds }));
