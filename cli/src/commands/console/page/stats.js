// The stats table, with a row for each broker.

import { byId, lacks, show, table } from "./dom.js";

const COUNTERS = [
  "enqueue",
  "dequeue",
  "dispatch",
  "forward",
  "inflight",
  "consumers",
  "duplicates",
];

/** @param {import("./api.js").Answers["stats"]} stats */
export function showStats(stats) {
  const names = Object.keys(stats.brokers).sort((a, b) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  /** @type {import("./dom.js").Column<string>[]} */
  const columns = COUNTERS.map((key) => [key, "number", (name) => stats.brokers[name]?.[key] ?? 0]);
  const rows = table(
    names,
    (name) => name,
    [["Broker", "", (name) => name], ...columns],
    names.length,
  );
  show(byId("stats-table"), rows, ...lacks(stats));
}
