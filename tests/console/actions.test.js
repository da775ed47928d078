// What can be done to a whole queue.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { firstLine, hasDepth, network, SINGLE } from "./harness.js";

const { open, run, start, fill, processes, frozen } = await network(SINGLE);

/** @param {string} name */
const depthOf = (name) => JSON.parse(run("a", "queue", "ls", name, "-o", "json")).queues[0].depth;

test("browse, redrive, purge and quit, with the keyboard alone", async (t) => {
  const { page, button, row } = await open(t);
  /** Tab leads to a table, and the arrows to a button in it. @param {string} name */
  const reach = async (name) => {
    const keyTowards = (/** @type {Element} */ target) => {
      const focus = document.activeElement;
      if (focus === target) return null;
      if (!target.closest("table")?.contains(focus)) return "Tab";
      const isAhead = focus.compareDocumentPosition(target) & Node.DOCUMENT_POSITION_FOLLOWING;
      if (target.closest("tr").contains(focus)) return isAhead ? "ArrowRight" : "ArrowLeft";
      return isAhead ? "ArrowDown" : "ArrowUp";
    };
    for (let presses = 0; presses < 40; presses += 1) {
      const key = await button(name).evaluate(keyTowards);
      if (!key) return;
      await page.keyboard.press(key);
    }
    assert.fail(`the keys do not reach ${name}`);
  };
  /** @param {string[]} names */
  const press = async (...names) => {
    for (const name of names) {
      await reach(name);
      await page.keyboard.press("Enter");
    }
  };
  run("a", "pub", "queue:orders", "one espresso");
  run("a", "sub", "queue:orders", "--nack", "--count", "1");

  await hasDepth(row("queue:dlq.orders"), 1);
  await press("Browse queue:dlq.orders");
  await page.getByRole("dialog").getByText("one espresso").waitFor();
  await page.keyboard.press("Escape");
  await press("Redrive queue:dlq.orders", "Redrive");
  await page.getByText("Sent 1 dead letter back.").waitFor();

  await reach("Purge queue:orders");
  run("a", "pub", "queue:orders", "one tea");
  run("a", "pub", "queue:a-new-first-row", "x");
  await row("queue:a-new-first-row").waitFor();
  // The focus has outlasted the update, and the first choice is the safe one.
  await page.keyboard.press("Enter");
  await page.getByRole("dialog", { name: "Purge queue:orders?" }).waitFor();
  await page.keyboard.press("Enter");
  await press("Purge queue:orders", "Purge");
  await page.getByText("Purged 2 messages.").waitFor();
  await hasDepth(row("queue:orders"), 0);

  const subscriber = start("a", "sub", "topic:t");
  await firstLine(subscriber.stderr);
  const ended = once(subscriber, "exit");
  const { consumers } = JSON.parse(run("a", "clients", "-o", "json"));
  await press(`Quit ${consumers[0].id}`, "Quit");
  assert.equal((await ended)[0], 1);
});

test("a purge takes no more than it asked about", async (t) => {
  fill("queue:growing", 2);
  const { page, click } = await open(t);
  await click("Purge queue:growing");
  await page.getByRole("dialog").getByText("2 messages").waitFor();
  fill("queue:growing", 500);
  await click("Purge");
  assert.equal(await page.getByText(/^Purged /).innerText(), "Purged 2 messages.");
  assert.equal(depthOf("queue:growing"), 500);
});

test("a redrive takes no more than it asked about", async (t) => {
  fill("queue:failing", 5);
  run("a", "sub", "queue:failing", "--reject", "--prefetch", "0", "--count", "2");
  const { page, click } = await open(t);
  await click("Redrive queue:dlq.failing");
  run("a", "sub", "queue:failing", "--reject", "--count", "3");
  await click("Redrive");
  assert.equal(await page.getByText(/^Sent /).innerText(), "Sent 2 dead letters back.");
  assert.equal(depthOf("queue:dlq.failing"), 3);
});

test("a redrive by pattern shows what it matches, and takes only that", async (t) => {
  for (const name of ["queue:shop.eu", "queue:shop.us", "queue:bank"]) {
    fill(name, 2);
    run("a", "sub", name, "--reject", "--count", "2");
  }
  const { page, click, row, screenshot } = await open(t);
  await hasDepth(row("queue:dlq.bank"), 2);
  await click("Redrive by pattern");
  await page.getByRole("dialog").getByText("queue:dlq.bank").waitFor();
  await page.getByLabel("Pattern", { exact: true }).fill("queue:dlq.shop.*");
  await page.getByText("This sends up to 4 dead letters back").waitFor();
  await screenshot("redrive", false);
  fill("queue:shop.eu", 1);
  run("a", "sub", "queue:shop.eu", "--reject", "--count", "1");
  await page.keyboard.press("Enter");
  await page.getByText("Sent 4 dead letters back from 2 queues.").waitFor();
  const left = ["dlq.shop.eu", "dlq.shop.us", "dlq.bank"].map((it) => depthOf(`queue:${it}`));
  assert.deepEqual(left, [1, 0, 2]);
});

test("a paused queue is marked, and delivers once it is resumed", async (t) => {
  fill("queue:gated", 1);
  const { page, click, row } = await open(t);
  await click("Pause queue:gated", "Pause");
  await row("queue:gated").getByText("paused").waitFor();
  const subscriber = start("a", "sub", "queue:gated", "--count", "1");
  const delivered = firstLine(subscriber.stdout);
  await row("queue:gated").locator('[data-heading="Consumers"]').getByText("1").waitFor();
  assert.equal(depthOf("queue:gated"), 1);
  await click("Resume queue:gated", "Resume");
  assert.equal(await delivered, "message 1");
  await page.getByText("paused", { exact: true }).waitFor({ state: "hidden" });
});

test("a redrive says what it kept", async (t) => {
  run("a", "sub", "topic:t", "--durable", "d", "--count", "0");
  run("a", "pub", "topic:t", "x");
  run("a", "sub", "topic:t", "--durable", "d", "--reject", "--count", "1");
  run("a", "queue", "delete", "topic:t", "--durable", "d");
  const { page, click } = await open(t);
  await click("Redrive queue:dlq.t", "Redrive");
  await page.getByText("Sent 0 dead letters back. Kept 1 dead letter: ").waitFor();
});

test("a slow action, browse or trace says that it runs, and then how it ended", async (t) => {
  const id = run("a", "pub", "queue:slow", "x");
  fill("queue:gone", 1);
  const { page, click } = await open(t);
  await click("Purge queue:gone");
  run("a", "queue", "delete", "queue:gone");
  await click("Purge");
  await page.getByText(/^Purging queue:gone failed: .*queue:gone/).waitFor();
  await click("Dismiss", "Purge queue:slow");

  await frozen(processes("a").pids[0], async () => {
    await click("Purge");
    await page.getByText("Purging queue:slow…").waitFor();
    await page.getByLabel("Message ID").fill(id);
    await page.keyboard.press("Enter");
    await page.getByText(`Tracing ${id}…`).waitFor();
    await click("Browse queue:slow");
    await page.getByRole("dialog").getByText("Reading…").waitFor();
  });
  await page.getByRole("dialog").getByText("Purged 1 message.").waitFor();
  assert.equal(await page.getByText("Purging queue").count(), 0);
});
