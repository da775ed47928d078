// The table of queues and durable subscriptions. Each has one row, and more for its parts on request.

import { actions, title } from "./actions.js";
import { browse } from "./browse.js";
import { chart, recordDepths } from "./chart.js";
import { button, byId, counted, digits, h, remark, typed } from "./dom.js";
import { matcher } from "./filter.js";
import { showList } from "./list.js";
import { homes, joinParts, withSilent } from "./parts.js";
import { redriveByPattern } from "./redrive.js";
import { table } from "./table.js";

/**
 * @import {Answers, Listed, Part, Queue} from "./api.js"
 * @typedef {Queue & {isPart?: boolean}} Row
 */

const MAX_OUTBOXES = 10;

/** @type {Answers["queues"] | null} */
let listed = null;
/** @type {Queue[]} */
let queues = [];
/** @type {Set<string>} The keys of the queues whose parts are shown. */
const opened = new Set();

/** @param {Part} queue */
const keyOf = ({ name, durable }) => JSON.stringify([name, durable]);

/** @param {Row} row */
const rowKey = (row) => keyOf(row) + (row.isPart ? (row.partition?.name ?? row.home) : "");

/** @param {Answers["queues"]} latest */
export function showQueues(latest) {
  listed = latest;
  const fresh = latest.queues.flatMap(partsOf);
  // A partition whose home is silent is listed, with no numbers. Its last ones are better.
  const all = withSilent(fresh, queues, latest);
  const parts = new Map(
    all.map((part) => [keyOf(part) + (part.partition?.name ?? part.home), part]),
  );
  queues = joinParts([...parts.values()], keyOf, {
    sum: ["depth", "inflight", "bytes"],
    // A consumer attaches to every part.
    max: ["consumers"],
  });
  for (const queue of queues) queue.paused = queue.parts.some((part) => part.paused);
  const charted = [...new Set([...filtered(), ...queues])].flatMap(rowsOf);
  recordDepths(charted.map((row) => [rowKey(row), row.isSilent ? null : row.depth]));
  draw();
}

/** @param {Listed} queue @returns {Part[]} */
function partsOf({ partitions, ...queue }) {
  return (
    partitions?.map(({ index, name, home, depth, inflight, consumers, bytes, paused }) => ({
      ...queue,
      partition: { index, name },
      home,
      paused: paused ?? false,
      depth: depth ?? 0,
      inflight: inflight ?? 0,
      consumers: consumers ?? 0,
      bytes: bytes ?? 0,
      isSilent: depth === null,
      isUnknown: depth === null,
    })) ?? [queue]
  );
}

/** @param {Queue} queue @returns {Row[]} */
function rowsOf(queue) {
  const parts = queue.parts.length > 1 && opened.has(keyOf(queue)) ? queue.parts : [];
  const ordered = parts.toSorted(
    (a, b) => (a.partition?.index ?? 0) - (b.partition?.index ?? 0) || (a.home < b.home ? -1 : 1),
  );
  return [queue, ...ordered.map((part) => ({ ...part, parts: [part], isPart: true }))];
}

function filtered() {
  const matches = matcher(typed("queue-filter"));
  return queues.filter((queue) => matches(queue.name, title(queue)));
}

function draw() {
  if (!listed) return;
  const matching = filtered();
  const rows = table(
    matching.flatMap(rowsOf),
    rowKey,
    [
      ["Name", "name", label],
      ["Home", "home", homes],
      ["Depth over time", "chart", (row) => chart(rowKey(row))],
      ["Depth", "number", size("depth")],
      ["In flight", "number", size("inflight")],
      ["Consumers", "number", size("consumers")],
      ["Bytes", "number", size("bytes")],
      ["Actions", "actions", (row) => (row.isPart ? partActions(row) : queueActions(row))],
    ],
    {
      kind: "cards queues",
      kindOf: (row) => [row.isSilent && "silent", row.isPart && "part"].filter(Boolean).join(" "),
    },
  );
  const count = { all: queues.length, matching: matching.length };
  showList("queue", listed, count, rows, ...outboxes(listed.outboxes));
}

/** @param {keyof import("./api.js").Sizes} name @returns {(row: Row) => number | string} */
const size = (name) => (row) => (row.parts.some((part) => part.isUnknown) ? "?" : row[name]);

/** @param {Row} row */
function label(row) {
  const part = row.partition ? `partition ${row.partition.index}` : `at ${row.home}`;
  return [
    h("span", {}, row.isPart ? part : title(row)),
    row.paused && h("span", { class: "badge" }, "paused"),
  ];
}

/** @param {Queue} queue */
function queueActions(queue) {
  if (queue.parts.length === 1) return actions(queue);
  const parts = counted(queue.parts.length, "part");
  const toggle = button(parts, `${parts} of ${title(queue)}`, () => {
    if (!opened.delete(keyOf(queue))) opened.add(keyOf(queue));
    draw();
  });
  toggle.ariaExpanded = String(opened.has(keyOf(queue)));
  return [...actions(queue), toggle];
}

/** @param {Part} part */
function partActions({ name, partition }) {
  if (!partition) return null;
  const what = `partition ${partition.index} of ${name}`;
  return button("Browse", `Browse ${what}`, () =>
    browse({ name: partition.name, durable: null }, what),
  );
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
byId("redrive").addEventListener("click", () => listed && redriveByPattern(queues, listed));
