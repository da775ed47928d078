// The producers and consumers.

import { call } from "./api.js";
import { confirmed } from "./dialog.js";
import { button, byId, typed } from "./dom.js";
import { matcher } from "./filter.js";
import { showList } from "./list.js";
import { table } from "./table.js";

/** @import {Answers, Client} from "./api.js" */

/** @type {Answers["clients"] | null} */
let listed = null;

/** @param {Answers["clients"]} latest */
export function showClients(latest) {
  listed = latest;
  draw();
}

function draw() {
  if (!listed) return;
  const [all, matches] = [
    [...listed.producers, ...listed.consumers],
    matcher(typed("client-filter")),
  ];
  const clients = all.filter((it) =>
    matches(it.destination, title(it), it.name, it.id, it.address, it.protocol, it.role, it.broker),
  );
  const rows = table(
    clients,
    (client) => client.id,
    [
      ["Client", "name", title],
      ["Protocol", "", (client) => client.protocol],
      ["ID", "", (client) => client.id],
      ["Address", "", (client) => client.address],
      ["Role", "", (client) => client.role],
      ["At", "", (client) => client.broker],
      ["Destination", "name", (client) => client.destination],
      ["Messages", "number", (client) => client.messages],
      ["Actions", "actions", quit],
    ],
    { kind: "cards" },
  );
  showList("client", listed, { all: all.length, matching: clients.length }, rows);
}

/** @param {Client} client */
function title({ clientId, pod, name }) {
  return clientId && pod ? `${clientId} in ${pod}` : clientId || pod || name || "unnamed";
}

/** @param {Client} client */
function quit({ id, role, address }) {
  const consequence = `This ${role} connected from ${address}. It is told to quit, and does not reconnect.`;
  const action = async () => `Disconnected ${(await call("quit", { id })).id}.`;
  return button("Quit", `Quit ${id}`, () =>
    confirmed(["Quit", "Disconnecting"], id, consequence, action),
  );
}

byId("client-filter").addEventListener("input", draw);
