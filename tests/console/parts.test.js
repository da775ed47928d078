// Partitioned queues, and durable subscriptions that have several homes.

import assert from "node:assert/strict";
import { test } from "node:test";
import { hasDepth, network } from "./harness.js";

const { open, run, fill, processes, frozen } = await network({
  brokers: [{ name: "a" }, { name: "b" }],
  destinations: [
    { match: "queue:clicks", partitions: 4, homes: ["a", "b"] },
    { match: "topic:news.a", home: "a" },
    { match: "topic:news.b", home: "b" },
  ],
});

/** @param {string} pattern */
const listed = (pattern) => JSON.parse(run("a", "queue", "ls", pattern, "-o", "json")).queues;

/** @param {import("playwright-core").Page} page @param {string} heading */
const column = (page, heading) =>
  page.locator(`#queue-table .part [data-heading="${heading}"]`).allInnerTexts();

test("a partitioned queue has one row, and its parts on request", async (t) => {
  for (const key of "abcdefgh") fill("queue:clicks", 10, "--key", key);
  const [{ partitions }] = listed("queue:clicks");
  const { page, click, row } = await open(t);
  await hasDepth(row("queue:clicks"), 80);
  assert.equal(await page.locator("#queue-table tbody tr").count(), 1);
  await click("4 parts of queue:clicks");
  const depths = partitions.map((it) => String(it.depth));
  assert.deepEqual(await column(page, "Depth"), depths);

  const { index, depth } = partitions.find((it) => it.depth > 0 && it.depth < 50);
  await click(`Browse partition ${index} of queue:clicks`);
  await page.getByText(`Messages 1 to ${depth}. There are no more.`).waitFor();
  // The pages of the whole queue go from one partition to the next.
  await click("Close", "Browse queue:clicks");
  await page.getByText("Messages 1 to 50. More follow.").waitFor();
  await click("Next page");
  await page.getByText("Messages 51 to 80. There are no more.").waitFor();
  await click("Close");

  await click("Purge queue:clicks");
  for (const key of "abcd") fill("queue:clicks", 1, "--key", key);
  await click("Purge");
  assert.equal(await page.getByText(/^Purged |failed/).innerText(), "Purged 80 messages.");
  assert.equal(listed("queue:clicks")[0].depth, 4);
});

test("a paused partition is marked, and no other", async (t) => {
  run("a", "queue", "pause", "queue:clicks?partition=1/4");
  t.after(() => run("a", "queue", "resume", "queue:clicks"));
  const { page, click, row } = await open(t);
  await click("4 parts of queue:clicks");
  await row("partition 1").getByText("paused").waitFor();
  await row("queue:clicks").getByText("paused").waitFor();
  assert.equal(await page.locator("#queue-table .part .badge").count(), 1);
  await page.locator("#findings code", { hasText: "spanmq queue resume queue:clicks" }).waitFor();
});

test("a subscription with two homes has one row, and a purge asks about both", async (t) => {
  run("a", "sub", "topic:news.*", "--durable", "all", "--count", "0");
  fill("topic:news.a", 2);
  fill("topic:news.b", 3);
  const { page, click, row } = await open(t);
  await hasDepth(row("topic:news.* (all)"), 5);
  await click("2 parts of topic:news.* (all)");
  await hasDepth(row("at b"), 3);
  await click("Purge topic:news.* (all)");
  await page.getByText("This drops 5 messages").waitFor();
  fill("topic:news.b", 1);
  await click("Purge");
  assert.equal(await page.getByText(/^Purged |failed/).innerText(), "Purged 5 messages.");
});

test("a silent home's partitions keep their last numbers, or have none", async (t) => {
  for (const key of "abcd") fill("queue:clicks", 1, "--key", key);
  const [{ partitions, depth }] = listed("queue:clicks");
  const { page, click, row, screenshot } = await open(t);
  await hasDepth(row("queue:clicks"), depth);
  await click("4 parts of queue:clicks");
  await frozen(processes("b").pids[0], async () => {
    await row("queue:clicks").getByText("b (no answer)").waitFor();
    const known = partitions.map((it) => String(it.depth));
    assert.deepEqual(await column(page, "Depth"), known);
    await screenshot("parts");
    await page.reload();
    await click("4 parts of queue:clicks");
    const unknown = partitions.map((it) => (it.home === "b" ? "?" : String(it.depth)));
    assert.deepEqual(await column(page, "Depth"), unknown);
  });
});
