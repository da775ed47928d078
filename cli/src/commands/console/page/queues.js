// The table of queues and durable subscriptions.

import { actions, title } from "./actions.js";
import { chart, interruptCharts, recordDepths } from "./chart.js";
import { byId, counted, digits, h, remark, typed } from "./dom.js";
import { matcher } from "./filter.js";
import { showList } from "./list.js";
import { table } from "./table.js";

/** @import {Answers, Part, Queue} from "./api.js" */

const MAX_OUTBOXES = 10;

/** @type {Answers["queues"] | null} */
let listed = null;
/** @type {Queue[]} */
let queues = [];

/** @param {Part | Queue} queue */
const keyOf = ({ name, durable }) => JSON.stringify([name, durable]);

/** @param {Answers["queues"]} latest */
export function showQueues(latest) {
  listed = latest;
  const silent = queues
    .flatMap((queue) => queue.parts)
    .filter((part) => latest.unreachable?.includes(part.home))
    .map((part) => ({ ...part, isSilent: true }));
  queues = join([...latest.queues, ...silent]);
  const charted = [...new Set([...filtered(), ...queues])];
  recordDepths(charted.map((queue) => [keyOf(queue), queue.isSilent ? null : queue.depth]));
  draw();
}

export function doubtQueues() {
  interruptCharts();
}

/**
 * Makes one queue of the parts that several homes have of it, and sorts the queues by name.
 * @param {Part[]} all
 * @returns {Queue[]}
 */
function join(all) {
  /** @type {Map<string, Queue>} */
  const joined = new Map();
  for (const part of all) {
    const queue = joined.get(keyOf(part));
    if (!queue) {
      joined.set(keyOf(part), { ...part, parts: [part] });
      continue;
    }
    queue.parts.push(part);
    queue.depth += part.depth;
    queue.inflight += part.inflight;
    queue.bytes += part.bytes;
    // A consumer attaches to every part.
    queue.consumers = Math.max(queue.consumers, part.consumers);
    queue.isSilent ||= part.isSilent;
  }
  return [...joined].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, queue]) => queue);
}

function filtered() {
  const matches = matcher(typed("queue-filter"));
  return queues.filter((queue) => matches(queue.name, title(queue)));
}

function draw() {
  if (!listed) return;
  const matching = filtered();
  const rows = table(
    matching,
    keyOf,
    [
      ["Name", "name", title],
      ["Home", "home", homes],
      ["Depth over time", "chart", (queue) => chart(keyOf(queue))],
      ["Depth", "number", (queue) => queue.depth],
      ["In flight", "number", (queue) => queue.inflight],
      ["Consumers", "number", (queue) => queue.consumers],
      ["Bytes", "number", (queue) => queue.bytes],
      ["Actions", "actions", actions],
    ],
    { kind: "cards", kindOf: (queue) => (queue.isSilent ? "silent" : null) },
  );
  const count = { all: queues.length, matching: matching.length };
  showList("queue", listed, count, rows, ...outboxes(listed.outboxes));
}

/** @param {Queue} queue */
function homes({ parts }) {
  const names = [...new Set(parts.map((part) => part.home))].sort();
  return names.flatMap((name, place) => [
    place > 0 && ", ",
    parts.some((part) => part.home === name && part.isSilent)
      ? h("span", { class: "bad" }, `${name} (no answer)`)
      : name,
  ]);
}

/** @param {import("./api.js").Outbox[]} all */
function outboxes(all) {
  const matches = matcher(typed("queue-filter"));
  const lines = all
    .filter((it) => matches(it.name))
    .map((it) => `${counted(it.depth, "message")} for ${it.name} in the outbox of ${it.broker}.`);
  const more = lines.splice(MAX_OUTBOXES).length;
  if (more > 0) lines.push(`Outboxes hold messages for ${digits(more)} more.`);
  return lines.map(remark);
}

byId("queue-filter").addEventListener("input", draw);
