// Asks for a message's path, and lists it beside the tree.

import { call, reason } from "./api.js";
import { button, byId, h, lacks, remark, show, typed, warning } from "./dom.js";
import { inMs } from "./sites.js";
import { table } from "./table.js";
import { showPath } from "./tree.js";

/** @import {Hop} from "./api.js" */

/** Counts the questions, so that a late answer does not replace a newer one. */
let asked = 0;

/** @param {Hop} hop @param {string | null} usual */
function tell(hop, usual) {
  const { event, peer, roundTripMs, destination, consumer, protocol, clientId, detail } = hop;
  return [
    event,
    peer && ` ${event === "received" ? "from" : "to"} ${peer}`,
    roundTripMs && event === "received" && `, round trip ${inMs(roundTripMs)}`,
    destination && (destination !== usual || event === "published") && ` (${destination})`,
    consumer && ` to ${consumer}`,
    clientId &&
      (consumer ? ` (${protocol} client ${clientId})` : ` by ${protocol} client ${clientId}`),
    detail && `: ${detail}`,
  ]
    .filter(Boolean)
    .join("");
}

/** @param {string} id */
export async function trace(id) {
  const turn = ++asked;
  /** @type {HTMLInputElement} */ (byId("trace-id")).value = id;
  showPath([]);
  show(byId("hops"), remark(`Tracing ${id}…`));
  /** @type {import("./api.js").Answers["trace"]} */
  const path = await call("trace", { id }).catch((error) => ({
    hops: [],
    incomplete: reason(error),
  }));
  if (turn !== asked) return;
  const [first] = path.hops;
  showPath(path.hops);
  show(
    byId("hops"),
    !!first &&
      table(path.hops, () => null, [
        ["ms", "number", (hop) => Date.parse(hop.time) - Date.parse(first.time)],
        ["Broker", "", (hop) => (hop.site ? `${hop.broker} @${hop.site}` : hop.broker)],
        [`From ${first.time}`, "", (hop) => tell(hop, first.destination)],
      ]),
    !!path.others &&
      h(
        "p",
        {},
        `This is ${path.id}. Others have the same ID from their sender: `,
        ...path.others.map((other) => button(other.id, `Trace ${other.id}`, () => trace(other.id))),
      ),
    !!path.incomplete && warning(path.incomplete),
    ...lacks(path),
  );
}

byId("trace-form").addEventListener("submit", (event) => {
  event.preventDefault();
  trace(typed("trace-id"));
});

byId("trace-form").addEventListener("reset", () => {
  asked += 1;
  showPath([]);
  show(byId("hops"));
});
