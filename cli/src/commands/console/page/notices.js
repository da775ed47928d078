// Says that an action runs, for as long as it does, and then what came of it.

import { reason } from "./api.js";
import { button, byId, h, show, withCode } from "./dom.js";

const SHOWN_MS = 8000;
const MAX_ENDED = 3;

/** @typedef {{id: number, text: string, state: "running" | "done" | "failed"}} Notice */

const element = byId("notices");
/** @type {Notice[]} */
let notices = [];
let lastId = 0;

/**
 * A failure stays until it is dismissed.
 * @param {string} doing Such as "Purging queue:orders".
 * @param {() => Promise<string>} action Says what it has done.
 */
export async function report(doing, action) {
  /** @type {Notice} */
  const notice = { id: ++lastId, text: `${doing}…`, state: "running" };
  const ended = notices.filter((it) => it.state !== "running");
  notices = [...notices.filter((it) => !ended.slice(0, 1 - MAX_ENDED).includes(it)), notice];
  draw();
  try {
    [notice.text, notice.state] = [await action(), "done"];
    setTimeout(() => dismiss(notice), SHOWN_MS);
  } catch (error) {
    [notice.text, notice.state] = [`${doing} failed: ${reason(error)}.`, "failed"];
  }
  draw();
}

/** @param {string} text */
export function tell(text) {
  report("", async () => text);
}

/** @param {Notice} notice */
function dismiss(notice) {
  notices = notices.filter((it) => it !== notice);
  draw();
}

function draw() {
  /** @param {Notice} it */
  const line = (it) =>
    h(
      "div",
      { "data-key": it.id, class: it.state },
      ...withCode(it.text),
      it.state === "failed" && button("Dismiss", "Dismiss", () => dismiss(it)),
    );
  show(element, ...notices.map(line));
}

/**
 * Puts the notices where they can be seen and reached: all outside an open dialog is inert.
 * @param {Element} parent
 */
export function placeNotices(parent) {
  parent.append(element);
}
