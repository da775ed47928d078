// What can be done to a whole queue. None takes more messages than its question has named.

import { call } from "./api.js";
import { browse } from "./browse.js";
import { confirmed } from "./dialog.js";
import { button, counted } from "./dom.js";
import { report } from "./notices.js";

/** @import {Queue, Target} from "./api.js" */

/** @param {Target} queue */
export const title = ({ name, durable }) => (durable === null ? name : `${name} (${durable})`);

/** @param {Target} queue @returns {Target} */
const targetOf = ({ name, durable }) => ({ name, durable });

/** @param {Queue} queue */
export function actions(queue) {
  const name = title(queue);
  return [
    button("Browse", `Browse ${name}`, () => browse(targetOf(queue), name)),
    button("Redrive", `Redrive ${name}`, () => redrive(queue)),
    button("Purge", `Purge ${name}`, () => purge(queue)),
  ];
}

/** @param {Queue} queue */
const sayEmpty = (queue) => report("Looking", async () => `Nothing waits in ${title(queue)}.`);

/** @param {Queue} queue */
function redrive(queue) {
  const most = queue.depth;
  if (most === 0) return sayEmpty(queue);
  const consequence = `It has ${counted(most, "message")} waiting. The dead letters among them go back to their queues.`;
  return confirmed(["Redrive", "Redriving"], title(queue), consequence, async () => {
    const { redriven, kept = [] } = await call("redrive", { ...targetOf(queue), most });
    const stays = kept.map((it) => ` Kept ${counted(it.count, "dead letter")}: ${it.message}.`);
    return `Sent ${counted(redriven, "dead letter")} back.${stays.join("")}`;
  });
}

/** @param {Queue} queue */
function purge(queue) {
  const most = queue.depth;
  if (most === 0) return sayEmpty(queue);
  const loss = `This drops ${counted(most, "message")} for good, and no more. What consumers hold stays.`;
  return confirmed(["Purge", "Purging"], title(queue), loss, async () => {
    const { purged } = await call("purge", { ...targetOf(queue), most });
    return `Purged ${counted(purged, "message")}.`;
  });
}
