// What the page says while brokers do not answer, and afterwards.

import assert from "node:assert/strict";
import { test } from "node:test";
import { hasDepth, network, stop } from "./harness.js";

// The tests share it in this order, and the last one ends it.
const { dev, open, start, fill, processes, frozen } = await network({
  brokers: [{ name: "a" }, { name: "b" }, { name: "c" }],
  links: [
    { from: "a", to: "b" },
    { from: "b", to: "c" },
  ],
  destinations: [{ match: "queue:>", home: "c" }],
});
fill("queue:far", 5000);

/**
 * Starts to note each text that these elements show, however briefly.
 * @param {import("playwright-core").Page} page @param {string} selector
 * @returns {Promise<() => Promise<string[]>>} Gives the texts so far.
 */
async function record(page, selector) {
  const texts = await page.evaluateHandle((selector) => {
    const seen = new Set();
    new MutationObserver(() => {
      for (const element of document.querySelectorAll(selector)) seen.add(element.textContent);
    }).observe(document.body, { subtree: true, childList: true, characterData: true });
    return seen;
  }, selector);
  return () => texts.evaluate((seen) => [...seen]);
}

test("a silent home's queues stay, marked, and so do their charts", async (t) => {
  const { page, row, screenshot } = await open(t);
  const lines = row("queue:far").locator("polyline");
  await lines.and(page.locator('[points*=" "]')).waitFor({ state: "attached" });
  await frozen(processes("c").pids[0], async () => {
    await page.locator("#queues").getByText("No answer from c.").waitFor();
    assert.doesNotMatch(await page.locator("#queues").innerText(), /No queues/);
    assert.match(await row("queue:far").innerText(), /c \(no answer\)/);
    await screenshot("silent-home");
  });
  // One line from before, and one from after.
  await lines.nth(1).waitFor({ state: "attached" });
  await hasDepth(row("queue:far"), 5000);
  await row("queue:far").getByText("no answer").waitFor({ state: "hidden" });
});

test("a bridge's count from before an outage is not shown as a rate after it", async (t) => {
  const { page } = await open(t);
  const allUp = page.getByText("2 of 2 bridges up");
  await allUp.waitFor();
  const rates = await record(page, ".rate");
  await frozen(processes("b").pids[0], () => page.getByText("0 of 2 bridges up").waitFor());
  await allUp.waitFor();
  assert.deepEqual(
    (await rates()).filter((it) => /\d/.test(it)),
    [],
  );

  const producer = start("a", "pub", "queue:far", "--rate", "20");
  producer.stdout.resume();
  producer.stdin.end("x\n".repeat(2000));
  await page.locator('[data-key="b c"] .rate', { hasText: /^\d+→ \/s$/ }).waitFor();
  await stop(producer);
});

test("the page warns, in sight, while it still waits for its own broker", async (t) => {
  const { page, screenshot } = await open(t);
  await page.setViewportSize({ width: 640, height: 400 });
  await page.getByText("2 of 2 bridges up").waitFor();
  await page.getByLabel("Filter clients").scrollIntoViewIfNeeded();
  const warnings = await record(page, "#trouble:not(:empty)");
  const warning = page.getByRole("alert").getByText("not current");
  await frozen(processes("a").pids[0], async () => {
    await warning.waitFor();
    assert.match((await warnings())[0], /has not answered for 3 s/, "it waited for a failure");
    const { y, height } = await warning.boundingBox();
    assert.ok((await page.evaluate(() => scrollY)) > 100 && y >= 0 && y + height <= 400, `${y}`);
    assert.doesNotMatch(await page.locator("#summary").innerText(), /bridges up/);
    await screenshot("own-broker-silent", false);
  });
  await warning.waitFor({ state: "hidden" });
  await page.getByText("2 of 2 bridges up").waitFor();
});

test("the death of its own broker is told with its cause, and not after a timeout", async (t) => {
  const { page } = await open(t);
  await page.getByText("2 of 2 bridges up").waitFor();
  await stop(dev);
  await page
    .getByRole("alert")
    .getByText(/current: cannot reach .*refused/i)
    .waitFor();
  assert.match(await page.title(), /^No answer/);
  assert.equal(await page.locator("main > :not(.stale)").count(), 0);
});
