// stompjs in a browser, from a listed origin and from others; and rhea and MQTT.js over WebSocket.

import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { on } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { after, test } from "node:test";
import mqtt from "mqtt";
import { chromium } from "playwright-core";
import rhea from "rhea";
import { WebSocket } from "ws";
import { network, next, PATIENCE_MS } from "./brokers.js";

const STOMPJS = new URL("node_modules/@stomp/stompjs/bundles/stomp.umd.js", import.meta.url);

/** Serves a page that has stompjs, and gives its origin. */
async function site() {
  const page = `<!doctype html><meta charset="utf-8"><script>${readFileSync(STOMPJS)}</script>`;
  const server = createServer((_, response) => response.end(page)).listen(0, "127.0.0.1");
  after(() => server.close());
  await next(server, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  return `http://127.0.0.1:${port}`;
}

const [shop, local] = [await site(), await site()];
const [brokers, browser] = await Promise.all([
  network({ access: { origins: [shop] } }),
  chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] }),
]);
after(() => browser.close());
const [plainSidecar, localSidecar] = await Promise.all([
  brokers.sidecar("c"),
  brokers.sidecar("c", "--origins", local),
]);
const page = await browser.newPage();

/** @typedef {{host: string, port: number}} Address */

/** @param {Address} address */
const url = ({ host, port }) => `ws://${host}:${port}/ws`;

/**
 * Has a page of this origin send a text and some bytes to itself through a queue.
 * @param {string} origin @param {Address} address
 */
async function visit(origin, address) {
  await page.goto(origin, { timeout: PATIENCE_MS });
  return page.evaluate(async (brokerURL) => {
    /** @type {typeof import("@stomp/stompjs")} */
    const { Client } = Reflect.get(globalThis, "StompJs");
    const client = new Client({ brokerURL, reconnectDelay: 0, heartbeatIncoming: 0 });
    const destination = `/queue/${crypto.randomUUID()}`;
    const bytes = Uint8Array.from({ length: 200_000 }, (_, at) => at);
    /** @type {unknown[]} */
    const seen = [];
    client.onStompError = (error) => seen.push(error.body);
    client.onConnect = () => {
      seen.push(Reflect.get(client.webSocket ?? {}, "protocol"));
      /** @param {import("@stomp/stompjs").IMessage} message */
      const take = (message) => {
        message.ack();
        if (message.headers.note) return void seen.push(message.body, message.headers.note);
        seen.push(message.binaryBody.join() === bytes.join());
        void client.deactivate();
      };
      client.subscribe(destination, take, { ack: "client" });
      client.publish({ destination, body: "naïve 😀", headers: { note: "a:b\nc" } });
      client.publish({ destination, binaryBody: bytes });
    };
    client.activate();
    const closed = await new Promise((resolve) => {
      client.onWebSocketClose = resolve;
    });
    return [...seen, closed.code];
  }, url(address));
}

const SERVED = ["v12.stomp", "naïve 😀", "a:b\nc", true, 1000];
const REFUSED = [1006];
const patient = { timeout: PATIENCE_MS };

test("a broker serves the pages that the manifest lists, and no others", patient, async () => {
  assert.deepEqual(await visit(shop, brokers.address("c")), SERVED);
  assert.deepEqual(await visit(local, brokers.address("c")), REFUSED);
});

test("a sidecar serves no page, unless it has been given its origin", patient, async () => {
  assert.deepEqual(await visit(shop, plainSidecar), REFUSED);
  assert.deepEqual(await visit(shop, localSidecar), REFUSED);
  assert.deepEqual(await visit(local, localSidecar), SERVED);
});

// Without a name, rhea skips SASL.
for (const [where, address, login] of /** @type {const} */ ([
  ["a broker, with SASL", brokers.address("c"), { username: "any", password: "any" }],
  ["a sidecar, without", plainSidecar, {}],
])) {
  test(`rhea sends and receives at ${where}`, patient, async () => {
    const dial = rhea.websocket_connect(WebSocket);
    const connection_details = dial(url(address), ["binary", "AMQPWSB10", "amqp"], {});
    const options = /** @type {any} */ ({ connection_details, reconnect: false, ...login });
    const [connection, queue] = [rhea.create_container().connect(options), randomUUID()];
    const messages = on(connection.open_receiver(queue), "message");
    const sender = connection.open_sender(queue);
    await next(sender, "sendable");
    const bodies = ["naïve 😀", randomBytes(1 << 20), ...Array(100).keys()];
    for (const body of bodies) sender.send({ body });
    for (const body of bodies)
      assert.deepEqual((await messages.next()).value[0].message.body, body);
    connection.close();
    await next(connection, "connection_close");
  });
}

test("MQTT.js sends through a sidecar to a subscriber at a broker", patient, async () => {
  const [reader, sender] = await Promise.all([
    mqtt.connectAsync(url(brokers.address("a")), { protocolVersion: 5 }, false),
    mqtt.connectAsync(url(plainSidecar), {}, false),
  ]);
  await reader.subscribeAsync("prices/+", { qos: 1 });
  const got = new Promise((resolve) => reader.once("message", (_, payload) => resolve(payload)));
  const body = randomBytes(1 << 20);
  await sender.publishAsync("prices/gold", body, { qos: 1 });
  assert.deepEqual(await got, body);
  await Promise.all([reader.endAsync(), sender.endAsync()]);
});
