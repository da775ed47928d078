// Tables. Each is one stop of the Tab key, and the arrows go through its buttons.

import { digits, h, remark } from "./dom.js";

/** @import {Child} from "./dom.js" */

export const MAX_ROWS = 200;
const PAGE_ROWS = 10;

/**
 * @template Row
 * @typedef {[heading: string, kind: string, cell: (row: Row) => Child | Child[] | number]} Column
 */

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string | null} keyOf
 * @param {Column<Row>[]} columns
 * @param {{most?: number, kind?: string, kindOf?: (row: Row) => string | null}} [options]
 *   A kind is a class in the style sheet.
 */
export function table(rows, keyOf, columns, { most = MAX_ROWS, kind, kindOf } = {}) {
  /** @param {Row} row */
  const cells = (row) =>
    columns.map(([heading, kind, cell]) => {
      const value = cell(row);
      const content = typeof value === "number" ? digits(value) : value;
      return h("td", { class: kind, "data-heading": heading }, ...[content].flat());
    });
  const headings = columns.map(([heading, kind]) =>
    h("th", { scope: "col", class: kind }, heading),
  );
  const shown = rows
    .slice(0, most)
    .map((row) => h("tr", { "data-key": keyOf(row), class: kindOf?.(row) ?? null }, ...cells(row)));
  const body = h("tbody", {}, ...shown);
  for (const [place, button] of body.querySelectorAll("button").entries()) {
    button.tabIndex = place === 0 ? 0 : -1;
  }
  return h(
    "div",
    {},
    h("table", { class: kind ?? null }, h("thead", {}, h("tr", {}, ...headings)), body),
    rows.length > most && remark(`${digits(rows.length - most)} more are not shown.`),
  );
}

/** @type {WeakMap<Element, HTMLButtonElement>} The button of each table that last had the focus. */
const lastFocused = new WeakMap();

/** @param {EventTarget | null} target */
const inTable = (target) =>
  target instanceof HTMLButtonElement && target.closest("tbody") ? target : null;

addEventListener("focusin", ({ target }) => {
  const button = inTable(target);
  const body = button?.closest("tbody");
  if (button && body) lastFocused.set(body, button);
});

/** Makes the button that last had the focus its table's stop. Each update makes it the first. */
function placeTabStops() {
  for (const body of document.querySelectorAll("tbody")) {
    const stop = lastFocused.get(body);
    if (!stop?.isConnected) continue;
    for (const button of body.querySelectorAll("button")) {
      button.tabIndex = button === stop ? 0 : -1;
    }
  }
}

/** @param {HTMLButtonElement} from @param {string} key */
function neighbour(from, key) {
  const rows = [...(from.closest("tbody")?.rows ?? [])]
    .map((row) => [...row.querySelectorAll("button")])
    .filter((buttons) => buttons.length > 0);
  const row = rows.findIndex((buttons) => buttons.includes(from));
  const column = rows[row]?.indexOf(from) ?? 0;
  /** @type {Record<string, [down: number, right: number]>} */
  const steps = {
    ArrowLeft: [0, -1],
    ArrowRight: [0, 1],
    ArrowUp: [-1, 0],
    ArrowDown: [1, 0],
    PageUp: [-PAGE_ROWS, 0],
    PageDown: [PAGE_ROWS, 0],
    Home: [-rows.length, 0],
    End: [rows.length, 0],
  };
  const step = steps[key];
  /** @type {<Item>(list: Item[], place: number) => Item | undefined} */
  const nearest = (list, place) => list[Math.max(0, Math.min(place, list.length - 1))];
  return step && nearest(nearest(rows, row + step[0]) ?? [], column + step[1]);
}

addEventListener("keydown", (event) => {
  if (event.key === "Tab") return placeTabStops();
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const button = inTable(event.target);
  const next = button && neighbour(button, event.key);
  if (!next) return;
  event.preventDefault();
  next.focus({ preventScroll: true });
  next.closest("tr")?.scrollIntoView({ block: "nearest" });
});
