// What topics retain.

import assert from "node:assert/strict";
import { test } from "node:test";
import { hasDepth, network } from "./harness.js";

const { open, run, fill } = await network({
  brokers: [{ name: "a" }],
  destinations: [
    { match: "topic:events.>", retain: { maxAge: "7d" } },
    { match: "topic:prices.>", keepLast: true },
  ],
});
fill("topic:events.orders", 60);
const marker = run("a", "pub", "topic:events.orders", "marker", "-H", "kind=marker");
run("a", "pub", "topic:events.refunds", "the newest");
for (const [metal, price] of [
  ["gold", "1"],
  ["silver", "2"],
  ["gold", "3"],
]) {
  run("a", "pub", `topic:prices.${metal}`, price);
}

/** @param {import("playwright-core").Page} page */
const bodies = (page) => page.locator('dialog [data-heading="Body"]').allInnerTexts();

test("retained messages are counted, and can be read from any start", async (t) => {
  const { page, click, screenshot } = await open(t);
  const rule = page.locator("#rule-table tr", { hasText: "topic:events.>" });
  assert.equal(await rule.locator('[data-heading="Messages"]').innerText(), "62");
  assert.equal(await rule.locator('[data-heading="Keeps"]').innerText(), "7days");
  await screenshot("retained");

  await click("Browse what topic:events.> retains");
  await page.getByText("Messages 1 to 50. More may follow.").waitFor();
  await click("Next page");
  await page.getByText("Messages 51 to 62. There are no more.").waitFor();
  assert.equal((await bodies(page))[0], "message 51");

  /** @param {Record<string, string>} inputs @param {string | RegExp} expected */
  const ask = async (inputs, expected) => {
    for (const [name, text] of Object.entries(inputs)) {
      await page.getByRole("textbox", { name, exact: true }).fill(text);
    }
    await page.keyboard.press("Enter");
    await page.getByRole("dialog").getByText(expected).waitFor();
  };
  await ask({ From: marker }, "Messages 1 to 1.");
  assert.deepEqual(await bodies(page), ["the newest"]);
  await page.setViewportSize({ width: 640, height: 800 });
  await screenshot("retained-narrow", false);
  await ask({ From: "yesterday" }, /"yesterday" is no place to start/);
  await ask({ From: "beginning", Selector: "kind = 'marker'" }, "Messages 1 to 1.");
  assert.deepEqual(await bodies(page), ["marker"]);
  await ask({ Topics: "topic:other" }, /They cannot be read: .*retain/);
});

test("last values are shown, one for each topic", async (t) => {
  const { page, click } = await open(t);
  await click("Last values of topic:prices.>");
  await page.getByText("Messages 1 to 2. There are no more.").waitFor();
  assert.deepEqual(await bodies(page), ["2", "3"]);
  await page.getByText("destination: topic:prices.silver").waitFor();
});

test("a durable subscription is wound back, if its topics retain anything", async (t) => {
  run("a", "sub", "topic:other", "--durable", "audit", "--count", "0");
  run("a", "sub", "topic:events.*", "--durable", "late", "--count", "0");
  const { page, click, button, row } = await open(t);
  await click("Rewind topic:events.* (late)");
  assert.equal(await button("Rewind topic:other (audit)").count(), 0);
  await page.keyboard.type("yesterday");
  await page.keyboard.press("Enter");
  const question = page.getByRole("dialog");
  await question.getByText(/"yesterday" is no place to start/).waitFor();
  assert.equal(await question.locator("input:focus").inputValue(), "yesterday");
  assert.doesNotMatch(await question.innerText(), /`/);
  await question.locator("input").fill(marker);
  await page.keyboard.press("Enter");
  await page.getByText("Gave 1 message back to topic:events.* (late).").waitFor();
  await hasDepth(row("topic:events.* (late)"), 1);
  assert.equal(
    run("a", "sub", "topic:events.*", "--durable", "late", "--count", "1"),
    "the newest",
  );
});
