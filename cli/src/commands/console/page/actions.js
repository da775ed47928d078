// What can be done to a whole queue or durable subscription.

import { call } from "./api.js";
import { browse, stays } from "./browse.js";
import { confirmed } from "./dialog.js";
import { button, counted } from "./dom.js";
import { tell } from "./notices.js";
import { isRetained, rewind } from "./retained.js";

/** @import {Queue, Target} from "./api.js" */

/** @param {Target} queue */
export const title = ({ name, durable }) => (durable === null ? name : `${name} (${durable})`);

/** @param {Target} queue @returns {Target} */
const targetOf = ({ name, durable }) => ({ name, durable });

/** @param {Queue} queue */
export function actions(queue) {
  /** @param {string} verb @param {() => void} action */
  const offer = (verb, action) => button(verb, `${verb} ${title(queue)}`, action);
  return [
    offer("Browse", () => browse(targetOf(queue), title(queue))),
    offer("Redrive", () => redrive(queue)),
    offer("Purge", () => purge(queue)),
    offer("Release", () => release(queue)),
    queue.paused ? offer("Resume", () => resume(queue)) : offer("Pause", () => pause(queue)),
    queue.durable !== null &&
      isRetained(queue.name) &&
      offer("Rewind", () => rewind(targetOf(queue), title(queue))),
  ];
}

/** Says so, if there is no number of messages to ask about. @param {Queue} queue */
function hasNoCount(queue) {
  if (queue.isSilent) tell(`A home of ${title(queue)} does not answer, so nothing is done.`);
  else if (queue.depth === 0) tell(`Nothing waits in ${title(queue)}.`);
  return queue.isSilent || queue.depth === 0;
}

/** @param {Queue} queue */
function redrive(queue) {
  if (hasNoCount(queue)) return;
  const effect = `It has ${counted(queue.depth, "message")} waiting. The dead letters among them go back to their queues.`;
  confirmed(["Redrive", "Redriving"], title(queue), effect, async () => {
    const done = await call("redrive", { ...targetOf(queue), most: queue.depth });
    return `Sent ${counted(done.redriven, "dead letter")} back.${stays(done, "dead letter")}`;
  });
}

/** @param {Queue} queue */
function purge(queue) {
  if (hasNoCount(queue)) return;
  const bounds = new Set(queue.parts.map((part) => part.purgeBound));
  if (bounds.has(null)) {
    return tell(
      `${title(queue)} is on a broker too old to limit a purge. Use \`spanmq queue purge\`.`,
    );
  }
  const loss = `This drops ${counted(queue.depth, "message")} for good. What consumers hold stays, and so does what is published from now on.`;
  confirmed(["Purge", "Purging"], title(queue), loss, async () => {
    const { purged } = await call("purge", { ...targetOf(queue), bound: [...bounds].join(" ") });
    return `Purged ${counted(purged, "message")}.`;
  });
}

/** @param {Queue} queue */
function release(queue) {
  const effect = `All that its consumers hold by then is taken from them, and goes out again. They now hold ${counted(queue.inflight, "message")}, and may still be at work.`;
  confirmed(["Release", "Releasing"], title(queue), effect, async () => {
    const done = await call("release", targetOf(queue));
    return `Released ${counted(done.released, "message")}.${stays(done)}`;
  });
}

/** @param {Queue} queue */
function pause(queue) {
  const effect = "It delivers nothing until it is resumed. Producers go on.";
  confirmed(["Pause", "Pausing"], title(queue), effect, async () => {
    await call("pause", targetOf(queue));
    return `Paused ${title(queue)}.`;
  });
}

/** @param {Queue} queue */
function resume(queue) {
  confirmed(["Resume", "Resuming"], title(queue), "It delivers again.", async () => {
    await call("resume", targetOf(queue));
    return `Resumed ${title(queue)}.`;
  });
}
