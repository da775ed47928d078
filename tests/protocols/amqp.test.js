// AMQP 1.0 with rhea, from a broker to a sidecar.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { on } from "node:events";
import { after, test } from "node:test";
import rhea from "rhea";
import { network, next, PATIENCE_MS } from "./brokers.js";

/** @type {import("rhea").Connection[]} */
const connections = [];
after(() => {
  for (const connection of connections) connection.close();
});
const brokers = await network();

/** Without a name, rhea skips SASL. @param {object} options */
async function connect(options) {
  const all = /** @type {import("rhea").ConnectionOptions} */ ({ reconnect: false, ...options });
  const connection = rhea.create_container().connect(all);
  connection.on("disconnected", () => {}).on("error", () => {});
  connections.push(connection);
  await next(connection, "connection_open");
  return connection;
}

const here = await connect(brokers.address("a"));
const there = await connect({ ...(await brokers.sidecar("c")), username: "any", password: "any" });

/**
 * Opens a receiver, and gives a function that waits for its next message.
 * @param {import("rhea").Connection} connection @param {import("rhea").ReceiverOptions} options
 */
async function listen(connection, options) {
  const receiver = connection.open_receiver(options);
  const messages = on(receiver, "message", { signal: AbortSignal.timeout(PATIENCE_MS) });
  await next(receiver, "receiver_open");
  return { receiver, take: async () => (await messages.next()).value[0] };
}

/** @param {import("rhea").Connection} connection @param {string} [address] */
async function senderTo(connection, address) {
  const sender = connection.open_sender({ target: address ? { address } : {} });
  await next(sender, "sendable");
  return sender;
}

test("more messages than a session's window come in order", async () => {
  const [count, sender] = [5_000, await senderTo(here, "many")];
  let sent = 0;
  const send = () => {
    while (sent < count && sender.sendable()) sender.send({ body: sent++, durable: true });
  };
  sender.on("sendable", send);
  send();
  const { take } = await listen(there, { source: "many", credit_window: 1_000 });
  for (let number = 0; number < count; number++) assert.equal((await take()).message.body, number);
});

test("a large request is answered at a dynamic node", async () => {
  const replies = await listen(here, { source: { address: "", dynamic: true } });
  const requests = await listen(there, { source: { address: "ask", capabilities: ["topic"] } });
  const body = { list: [1, "two", null], bytes: randomBytes(700_000) };
  const reply_to = replies.receiver.source.address;
  (await senderTo(here)).send({ to: "topic://ask", reply_to, message_id: 7, body });
  const { message } = await requests.take();
  const reply = { correlation_id: message.message_id, body: message.body };
  (await senderTo(there, message.reply_to)).send(reply);
  const answer = (await replies.take()).message;
  assert.deepEqual([answer.correlation_id, answer.body], [7, body]);
});

test("a selector, a failed delivery and a drain", async () => {
  const sender = await senderTo(here, "chosen");
  for (const n of [1, 2]) {
    sender.send({ body: n, application_properties: { n } });
    await next(sender, "accepted");
  }
  const source = { address: "chosen", filter: rhea.filter.selector("n = 2") };
  const { receiver, take } = await listen(there, { source, credit_window: 0, autoaccept: false });
  receiver.add_credit(5);
  (await take()).delivery.modified({ delivery_failed: true });
  const { message, delivery } = await take();
  assert.deepEqual([message.body, message.delivery_count], [2, 1]);
  delivery.accept();
  receiver.drain_credit();
  await next(receiver, "receiver_drained");
});

test("a rejection has our reason", async () => {
  const sender = await senderTo(here);
  sender.send({ body: "for nobody" });
  const { error } = (await next(sender, "rejected"))[0].delivery.remote_state;
  assert.match(`${error.condition} ${error.description}`, /^amqp:invalid-field INVALID_REQUEST/);
});
