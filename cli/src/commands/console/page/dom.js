// Builds and updates the page. Whatever is not an element here becomes a text node, never markup.

/**
 * @typedef {Node | string | null | false} Child
 * @typedef {Record<string, string | number | null>} Attributes
 */

const SVG = new Set(["svg", "g", "path", "rect", "circle", "text", "polyline", "polygon", "title"]);

/** @type {WeakMap<Node, () => void>} */
const actions = new WeakMap();

/** @param {Child[]} children */
const present = (children) => children.filter((child) => child !== null && child !== false);

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes, ...children) {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) element.setAttribute(name, String(value));
  }
  element.append(...present(children));
  return element;
}

/**
 * @param {string} text
 * @param {string} label What it does, in full, for a screen reader.
 * @param {() => void} action
 */
export function button(text, label, action) {
  const element = h("button", { type: "button", "aria-label": label }, text);
  actions.set(element, action);
  return element;
}

addEventListener("click", ({ target }) => target instanceof Node && actions.get(target)?.());

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/** @param {string} id */
export function typed(id) {
  const input = byId(id);
  return input instanceof HTMLInputElement ? input.value.trim() : "";
}

/**
 * Changes only what differs, so that the focus, a selection and a scroll outlast each update.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function show(parent, ...children) {
  const wanted = [...h("div", {}, ...children).childNodes];
  /** @param {Node} node @param {number} place */
  const keyOf = (node, place) =>
    `${node.nodeName} ${(node instanceof Element && node.getAttribute("data-key")) || place}`;
  const keys = new Set(wanted.map(keyOf));
  /** @type {Map<string, Node>} */
  const kept = new Map();
  for (const [place, node] of [...parent.childNodes].entries()) {
    if (keys.delete(keyOf(node, place))) kept.set(keyOf(node, place), node);
    else node.remove();
  }
  for (const [place, node] of wanted.entries()) {
    const old = kept.get(keyOf(node, place));
    if (old) update(old, node);
    const there = parent.childNodes[place] ?? null;
    if (there !== (old ?? node)) parent.insertBefore(old ?? node, there);
  }
}

/** @param {Node} old @param {Node} wanted */
function update(old, wanted) {
  if (!(old instanceof Element && wanted instanceof Element)) {
    if (old.nodeValue !== wanted.nodeValue) old.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const action = actions.get(wanted);
  if (action) actions.set(old, action);
  show(old, ...wanted.childNodes);
}

/** @param {string} text */
export function remark(text) {
  return h("p", { class: "quiet" }, text);
}

/** Shows what a message has between backticks as code. @param {string} text */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", {}, part) : part));
}

/** @param {string} text */
export function warning(text) {
  return h("p", { class: "bad" }, ...withCode(text));
}

/**
 * Says what is missing from an answer.
 * @param {import("./api.js").Lacks} answer
 */
export function lacks({ unreachable, lost = [], omitted }) {
  return [
    unreachable ? warning(`No answer from ${unreachable.join(", ")}.`) : null,
    ...lost.map((name) => warning(`Broker ${name} has lost its store.`)),
    omitted ? remark(`${digits(omitted)} more are not listed.`) : null,
  ];
}

/** @param {number} number */
export function digits(number) {
  return number.toLocaleString("en");
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export function compact(number) {
  return COMPACT.format(number);
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${digits(count)} ${noun}${count === 1 ? "" : "s"}`;
}
