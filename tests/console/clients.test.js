// The list of clients.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { connect } from "node:net";
import { test } from "node:test";
import { firstLine, network, SINGLE } from "./harness.js";

const { open, run, start, processes } = await network(SINGLE);

test("clients of one name are told apart, and found, by ID and address", async (t) => {
  for (const topic of ["topic:Prices.gold", "topic:news"]) {
    await firstLine(start("a", "sub", topic).stderr);
  }
  const { page } = await open(t);
  const rows = page.locator("#client-table tbody tr");
  await rows.nth(1).waitFor();
  const { consumers } = JSON.parse(run("a", "clients", "-o", "json"));
  for (const { id, address, destination } of consumers) {
    const shown = await rows.filter({ hasText: destination }).innerText();
    assert.ok(shown.includes(id) && shown.includes(address), shown);
  }
  for (const filter of [consumers[0].id.toUpperCase(), "prices.*"]) {
    await page.getByLabel("Filter clients").fill(filter);
    assert.equal(await rows.count(), 1, filter);
  }
  await page.getByLabel("Filter clients").fill("nobody");
  await page.getByText("“nobody” matches none of 2 clients.").waitFor();
});

test("a JMS client is listed, counted and traced by its own IDs", async (t) => {
  const { page, screenshot } = await open(t);
  const socket = connect(Number(processes("a").addresses[0].split(":")[1]), "127.0.0.1").resume();
  // What ActiveMQ's client has sent: its greeting, a connection, and twice a text.
  for (const type of [1, 3, 28, 28]) {
    const frame = readFileSync(`fuzz/seeds/openwire/type-${type}`);
    const length = Buffer.alloc(4);
    length.writeUInt32BE(frame.length);
    socket.write(Buffer.concat([length, frame]));
  }
  const keepAlive = setInterval(
    () => socket.write(Buffer.from([0, 0, 0, 6, 10, 0, 0, 0, 0, 0])),
    1000,
  );
  try {
    const clientId = "ID:vm-45001-1798756343431-100:1";
    for (const table of ["#client-table", "#stats-table"]) {
      await page
        .locator(`${table} tr`, { hasText: `${clientId}OpenWire` })
        .filter({ has: page.getByText("2", { exact: true }) })
        .waitFor();
    }
    const taken = run("a", "sub", "queue:testJoramQueue1ldw1nsfo39", "--count", "2", "-o", "json");
    const [first, second] = taken.split("\n").map((line) => JSON.parse(line));
    await page.getByLabel("Message ID").fill(first.senderId);
    await page.keyboard.press("Enter");
    await page.locator("#hops").getByText(`by OpenWire client ${clientId}`).waitFor();
    await page.locator("#hops").getByText("acknowledged").waitFor();
    await screenshot("jms");
    await page.getByRole("button", { name: `Trace ${second.id}` }).click();
    assert.equal(await page.getByLabel("Message ID").inputValue(), second.id);
  } finally {
    clearInterval(keepAlive);
    socket.destroy();
  }
});
