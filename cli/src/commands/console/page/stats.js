// The stats table, with a row for each broker, and the busiest clients that have a client ID.

import { byId, lacks, remark, show } from "./dom.js";
import { table } from "./table.js";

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
  /** @type {import("./table.js").Column<string>[]} */
  const columns = COUNTERS.map((key) => [key, "number", (name) => stats.brokers[name]?.[key] ?? 0]);
  const rows = table(names, (name) => name, [["Broker", "pinned", (name) => name], ...columns], {
    most: names.length,
  });
  const more = !!stats.moreClients && remark(`${stats.moreClients} more clients are not listed.`);
  show(byId("stats-table"), rows, !!stats.clients && busiest(stats.clients), more, ...lacks(stats));
}

/** @param {import("./api.js").ClientCounters[]} clients */
function busiest(clients) {
  return table(clients, (client) => `${client.broker} ${client.protocol} ${client.clientId}`, [
    ["Client ID", "name pinned", (client) => client.clientId],
    ["Protocol", "", (client) => client.protocol],
    ["At", "", (client) => client.broker],
    ["published", "number", (client) => client.published],
    ["delivered", "number", (client) => client.delivered],
  ]);
}
