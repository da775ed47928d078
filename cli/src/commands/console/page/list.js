// A table that has a filter, with the reason for whatever it lacks.

import { byId, counted, digits, lacks, remark, show, typed } from "./dom.js";
import { MAX_ROWS } from "./table.js";

/**
 * @param {"queue" | "rule" | "client"} noun Begins the IDs of its filter, its notes and its table.
 * @param {import("./api.js").Lacks} answer
 * @param {{all: number, matching: number}} count
 * @param {Element} rows
 * @param {import("./dom.js").Child[]} notes
 */
export function showList(noun, answer, { all, matching }, rows, ...notes) {
  const [filter, total] = [typed(`${noun}-filter`), counted(all, noun)];
  let tally = null;
  if (all === 0) {
    const isPartial = answer.unreachable || answer.lost;
    tally = isPartial ? `The other brokers have no ${noun}s.` : `No ${noun}s.`;
  } else if (filter) {
    tally = `“${filter}” matches ${matching === 0 ? "none" : digits(matching)} of ${total}.`;
  } else if (all > MAX_ROWS) {
    tally = `These are the first ${MAX_ROWS} of ${total}. The filter finds the others.`;
  }
  show(byId(`${noun}-notes`), ...lacks(answer), tally && remark(tally), ...notes);
  show(byId(`${noun}-table`), matching > 0 && rows);
}
