// Queues and durable subscriptions: their depth over time, and what can be done to them.

import { call, reason } from "./api.js";
import { ask, confirmed, notify } from "./dialog.js";
import { button, byId, counted, h, lacks, remark, show, table, typed } from "./dom.js";
import { trace } from "./trace.js";

/** @import {Answers, Message, Queue, Target} from "./api.js" */

const SHORTEST_MS = 30_000;
const KEPT_MS = 600_000;
const MAX_CHARTS = 1000;
const [WIDTH, HEIGHT] = [200, 26];

/** @type {Map<string, [time: number, depth: number][]>} */
let depths = new Map();
/** @type {Answers["queues"]} */
let listed = { queues: [], outboxes: [] };

/** @param {Target} queue */
const title = ({ name, durable }) => (durable === null ? name : `${name} (${durable})`);

/** @param {Queue} queue */
const keyOf = ({ name, durable, home }) => JSON.stringify([name, durable, home]);

function filtered() {
  const wanted = typed("queue-filter");
  return listed.queues.filter((queue) => title(queue).includes(wanted));
}

/** @param {Answers["queues"]} latest */
export function showQueues(latest) {
  listed = latest;
  const now = Date.now();
  const charted = [...new Set([...filtered(), ...listed.queues])].slice(0, MAX_CHARTS);
  depths = new Map(
    charted.map((queue) => {
      const samples = (depths.get(keyOf(queue)) ?? []).filter(([time]) => time > now - KEPT_MS);
      return [keyOf(queue), [...samples, [now, queue.depth]]];
    }),
  );
  draw();
}

function draw() {
  const queues = filtered();
  const waiting = listed.outboxes.map((it) =>
    remark(`${counted(it.depth, "message")} for ${it.name} in the outbox of ${it.broker}.`),
  );
  const rows = table(queues, keyOf, [
    ["Name", "name", title],
    ["Home", "", (queue) => queue.home],
    ["Depth over time", "", chart],
    ["Depth", "number", (queue) => queue.depth],
    ["In flight", "number", (queue) => queue.inflight],
    ["Consumers", "number", (queue) => queue.consumers],
    ["Bytes", "number", (queue) => queue.bytes],
    ["Actions", "actions", actions],
  ]);
  const content = queues.length > 0 ? rows : remark("No queues or durable subscriptions.");
  show(byId("queue-table"), content, ...waiting.slice(0, 10), ...lacks(listed));
}

/** @param {Queue} queue */
function chart(queue) {
  const samples = depths.get(keyOf(queue)) ?? [];
  const [first, last] = [samples[0]?.[0] ?? 0, samples.at(-1)?.[0] ?? 0];
  const peak = Math.max(0, ...samples.map(([, depth]) => depth));
  /** @param {number} time */
  const x = (time) =>
    (WIDTH * (1 - (last - time) / Math.max(SHORTEST_MS, last - first))).toFixed(1);
  /** @param {number} depth */
  const y = (depth) => (HEIGHT - 1 - ((HEIGHT - 3) * depth) / Math.max(1, peak)).toFixed(1);
  const points = samples.map(([time, depth]) => `${x(time)},${y(depth)}`).join(" ");
  return h(
    "svg",
    { class: "depth", width: WIDTH, height: HEIGHT, role: "img" },
    h("title", {}, `At most ${peak} in the last ${Math.round((last - first) / 1000)} s`),
    h("polygon", { points: `${x(first)},${HEIGHT} ${points} ${WIDTH},${HEIGHT}` }),
    h("polyline", { points }),
  );
}

/** @param {Queue} queue */
function actions(queue) {
  const [name, target] = [title(queue), { name: queue.name, durable: queue.durable }];
  const redrive = async () => {
    const { redriven, kept = [] } = await call("redrive", target);
    const stays = kept.map((it) => ` Kept ${counted(it.count, "dead letter")}: ${it.message}.`);
    return `Sent ${counted(redriven, "dead letter")} back.${stays.join("")}`;
  };
  const purge = async () => `Purged ${counted((await call("purge", target)).purged, "message")}.`;
  const loss = `It has ${counted(queue.depth, "message")} waiting. All that no consumer holds is dropped for good.`;
  return [
    button("Browse", `Browse ${name}`, () => browse(target).catch((it) => notify(reason(it)))),
    button("Redrive", `Redrive ${name}`, () =>
      confirmed("Redrive", name, "Dead letters that wait in it go back to their queues.", redrive),
    ),
    button("Purge", `Purge ${name}`, () => confirmed("Purge", name, loss, purge)),
  ];
}

/** @param {Target} target */
async function browse(target) {
  const { messages } = await call("browse", target);
  /** @param {Message} message */
  const headers = (message) =>
    Object.entries(message.headers)
      .map(([name, value]) => `${name}: ${JSON.stringify(value)}`)
      .join("\n");
  /** @param {Message} message */
  const follow = ({ id }) =>
    button("Trace", `Trace ${id}`, () => {
      /** @type {HTMLDialogElement} */ (byId("dialog")).close();
      byId("trace-id").focus();
      trace(id);
    });
  const rows = table(messages, (message) => message.id, [
    ["ID", "", (message) => message.id],
    ["Headers", "name", headers],
    ["Start of body", "name", (message) => message.body ?? `base64: ${message.bodyBase64}`],
    ["Bytes", "number", (message) => message.bodyBytes],
    ["Actions", "actions", follow],
  ]);
  const content = messages.length > 0 ? rows : "It is empty.";
  await ask(`The oldest messages in ${title(target)}`, content, ["Close"]);
}

byId("queue-filter").addEventListener("input", draw);
