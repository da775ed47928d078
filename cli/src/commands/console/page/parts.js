// Makes one row of the parts that several homes have of a queue, or of what a rule retains.

import { h } from "./dom.js";

/**
 * @typedef {{home: string, isSilent?: boolean}} AnyPart
 *   It is silent while its home does not answer. Its numbers are then the last that were known.
 */

/**
 * Adds the parts that a listing lacks because their homes did not answer.
 * @template {AnyPart} Part
 * @param {Part[]} listed
 * @param {{parts: Part[]}[]} before
 * @param {import("./api.js").Lacks} listing
 * @returns {Part[]}
 */
export function withSilent(listed, before, { unreachable = [] }) {
  const silent = before.flatMap((row) => row.parts).filter((it) => unreachable.includes(it.home));
  return [...listed, ...silent.map((part) => ({ ...part, isSilent: true }))];
}

/**
 * Gives the rows in the order of their keys. A row has its first part's fields, but for the numbers.
 * @template {string} Count
 * @template {AnyPart & Record<Count, number>} Part
 * @param {Part[]} all
 * @param {(part: Part) => string} keyOf
 * @param {{sum: Count[], max: Count[]}} counts
 * @returns {(Part & {parts: Part[]})[]}
 */
export function joinParts(all, keyOf, { sum, max }) {
  /** @type {Map<string, Part & {parts: Part[]}>} */
  const rows = new Map();
  for (const part of all) {
    const row = rows.get(keyOf(part));
    if (!row) {
      rows.set(keyOf(part), { ...part, parts: [part] });
      continue;
    }
    /** @type {Record<Count, number>} */
    const totals = row;
    for (const count of sum) totals[count] += part[count];
    for (const count of max) totals[count] = Math.max(totals[count], part[count]);
    row.isSilent ||= part.isSilent;
    row.parts.push(part);
  }
  return [...rows].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, row]) => row);
}

/** @param {{parts: AnyPart[]}} row */
export function homes({ parts }) {
  const names = [...new Set(parts.map((part) => part.home))].sort();
  return names.flatMap((name, place) => [
    place > 0 && ", ",
    parts.some((part) => part.home === name && part.isSilent)
      ? h("span", { class: "bad" }, `${name} (no answer)`)
      : name,
  ]);
}
