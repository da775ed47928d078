// The producers and consumers.

import { call } from "./api.js";
import { confirmed } from "./dialog.js";
import { button, byId, lacks, remark, show, table, typed } from "./dom.js";

/** @import {Answers, Client} from "./api.js" */

/** @type {Answers["clients"]} */
let listed = { producers: [], consumers: [] };

/** @param {Answers["clients"]} latest */
export function showClients(latest) {
  listed = latest;
  draw();
}

function draw() {
  const wanted = typed("client-filter");
  const clients = [...listed.producers, ...listed.consumers].filter((client) =>
    Object.values(client).some((value) => String(value).includes(wanted)),
  );
  const rows = table(clients, (client) => client.id, [
    ["Client", "name", title],
    ["Protocol", "", (client) => client.protocol],
    ["Role", "", (client) => client.role],
    ["At", "", (client) => client.broker],
    ["Destination", "name", (client) => client.destination],
    ["Messages", "number", (client) => client.messages],
    ["Actions", "actions", quit],
  ]);
  show(byId("client-table"), clients.length > 0 ? rows : remark("No clients."), ...lacks(listed));
}

/** @param {Client} client */
function title({ clientId, pod, name, address }) {
  return clientId && pod ? `${clientId} in ${pod}` : clientId || pod || name || address;
}

/** @param {Client} client */
function quit({ id, role, address }) {
  const consequence = `This ${role} connected from ${address}. It is told to quit, and does not reconnect.`;
  const action = async () => `Disconnected ${(await call("quit", { id })).id}.`;
  return button("Quit", `Quit ${id}`, () => confirmed("Quit", id, consequence, action));
}

byId("client-filter").addEventListener("input", draw);
