/**
 * @file DOM helpers. String children are inserted only as text nodes, so a name or caption cannot inject
 * markup.
 */

export const getElementById = (id) => document.getElementById(id);
export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** Return `byteCount` cryptographically random bytes as a hexadecimal string. */
export const generateRandomHex = (byteCount) =>
  [...crypto.getRandomValues(new Uint8Array(byteCount))]
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("");

/** Flatten nested `children`, and drop false, null, undefined and empty strings. */
const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

/** Replace the children of `element` with the flattened `children`, and return `element`. */
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}

/**
 * Create a `tag` element with `children`. `style` sets inline styles, `attrs` sets attributes, and the
 * remaining options are assigned as DOM properties.
 */
export function createElement(tag, { style = {}, attrs = {}, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  for (const [name, value] of Object.entries(attrs)) element.setAttribute(name, value);
  return setChildren(element, children);
}

export const createButton = (label, onclick, properties = {}) =>
  createElement("button", { type: "button", onclick, ...properties }, label);

/**
 * Update `parent` to contain exactly the elements in `children`, and return it. Unlike `setChildren`, leave
 * retained elements attached, so that they keep focus and continue playback.
 */
export function reconcileChildren(parent, ...children) {
  const nextChildren = new Set(flattenChildren(children));
  [...parent.children].filter((child) => !nextChildren.has(child)).forEach((child) => child.remove());
  [...nextChildren].forEach(
    (child, index) =>
      parent.children[index] === child || parent.insertBefore(child, parent.children[index] ?? null),
  );
  return parent;
}

// The serialized dependencies of each element's last render.
const dependenciesByElement = new WeakMap();

/**
 * Replace the children of `element` with the result of `renderChildren` if the JSON of `dependencies` differs
 * from that of the previous call. Return `element`.
 */
export function renderIfChanged(element, dependencies, renderChildren) {
  const serializedDependencies = JSON.stringify(dependencies);
  if (dependenciesByElement.get(element) !== serializedDependencies) setChildren(element, renderChildren());
  dependenciesByElement.set(element, serializedDependencies);
  return element;
}

/**
 * Return a function that maps `ids` to views. It calls `createView` for each new id, reuses cached views, and
 * evicts those whose id is not in `ids`.
 */
export function createViewCache(createView) {
  let views = new Map();
  return (ids) => [...(views = new Map(ids.map((id) => [id, views.get(id) ?? createView(id)]))).values()];
}

/** Show `error.message` in the page's error banner, or hide the banner if `error` is null. */
export function showErrorBanner(error) {
  getElementById("problem").hidden = !error;
  getElementById("problem").textContent = error?.message ?? "";
}

/** Start a browser download of `blob` as `fileName`. */
export function saveFile(fileName, blob) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
