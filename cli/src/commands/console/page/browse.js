// Browsing a queue, and what can be done to the messages that are found.

import { call } from "./api.js";
import { askWhereTo, confirmed, field } from "./dialog.js";
import { button, counted } from "./dom.js";
import { view } from "./viewer.js";

/**
 * @import {Kept, Target} from "./api.js"
 * @typedef {{id: string} | {selector: string}} Choice
 */

/** @param {Target} target @param {string} name */
export function browse(target, name) {
  view({
    title: `Messages in ${name}`,
    destination: target.name,
    inputs: [selectorField()],
    read: ({ selector }, cursor, signal) => call("browse", { ...target, selector, cursor }, signal),
    isSearch: ({ selector }) => !!selector,
    actionsOnOne: ({ id, isHeld }, reload) => [
      button("Move", `Move ${id}`, () => move(target, { id }, reload)),
      button("Remove", `Remove ${id}`, () => remove(target, { id }, reload)),
      isHeld && button("Release", `Release ${id}`, () => release(target, id, reload)),
    ],
    actionsOnAll: ({ selector }, reload) =>
      selector
        ? [
            button("Move matching", "Move matching", () => move(target, { selector }, reload)),
            button("Remove matching", "Remove matching", () =>
              remove(target, { selector }, reload),
            ),
          ]
        : [],
  });
}

export function selectorField() {
  return field("Selector", { name: "selector", placeholder: "such as region = 'eu'" }).label;
}

/**
 * Says why messages that were chosen stay as they were.
 * @param {{kept?: Kept[]}} outcome @param {string} noun
 */
export function stays({ kept = [] }, noun = "message") {
  return kept.map((it) => ` Kept ${counted(it.count, noun)}: ${it.message}.`).join("");
}

/** @param {Choice} choice */
const objectOf = (choice) => ("id" in choice ? choice.id : `all that match ${choice.selector}`);

/** @param {Choice} choice */
const subjectOf = (choice) =>
  "id" in choice ? "This message" : "Each message that matches by then, on this page or any other,";

/** @param {Target} target @param {Choice} choice @param {() => void} reload */
function remove(target, choice, reload) {
  const loss = `${subjectOf(choice)} is dropped for good, even if a consumer holds it.`;
  confirmed(["Remove", "Removing"], objectOf(choice), loss, async () => {
    const done = await call("remove", { ...target, choice }).finally(reload);
    return `Removed ${counted(done.removed, "message")}.${stays(done)}`;
  });
}

/** @param {Target} target @param {Choice} choice @param {() => void} reload */
function move(target, choice, reload) {
  const effect = `${subjectOf(choice)} goes to the end of another queue, which is made if need be.`;
  const question = { effect, placeholder: "queue:parked" };
  askWhereTo(["Move", "Moving"], objectOf(choice), question, async (to) => {
    // The reload is not awaited, so that the focus is back in the list before that changes.
    const done = await call("move", { ...target, choice, to }).finally(() => void reload());
    return `Moved ${counted(done.moved, "message")} to ${to}.${stays(done)}`;
  });
}

/** @param {Target} target @param {string} id @param {() => void} reload */
function release(target, id, reload) {
  const effect =
    "It is taken from its consumer, who may still be at work on it, and goes out again.";
  confirmed(["Release", "Releasing"], id, effect, async () => {
    const done = await call("release", { ...target, id }).finally(reload);
    return `Released ${counted(done.released, "message")}.${stays(done)}`;
  });
}
