// Sites in the tree and in their table.

import assert from "node:assert/strict";
import { test } from "node:test";
import { network, stop } from "./harness.js";

const hub = { name: "a", expose: {} };
const till = { name: "till", site: "shop17", storeAndForward: { enabled: true } };
const east = { name: "east", site: "us" };

test("a site joins, is traced through, goes away and is removed", async (t) => {
  const { open, run, edit, joinAs, processes } = await network({ brokers: [hub, till, east] }, t);
  const { page, screenshot } = await open(t);
  const row = (/** @type {string} */ site, /** @type {RegExp} */ hasText) =>
    page.locator(`#sites tr[data-key="${site}"]`, { hasText }).waitFor();
  await row("us", /not invited/);
  await page.locator("#findings").getByText("site shop17 has not been invited").waitFor();

  const [exposed] = JSON.parse(run("a", "topology", "-o", "json")).brokers;
  assert.equal(exposed.address, processes("a").addresses[0]);
  const shop = joinAs("shop17");
  await row("shop17", /attachedleaf.*till[\d.]+ ms to a$/);
  await page.locator('.broker[data-key="till"]', { hasText: "till @shop17" }).waitFor();
  await page.locator('[data-key="till a"] .rate', { hasText: /^[\d.]+ ms$/ }).waitFor();
  await screenshot("sites");

  edit({ brokers: [hub, till, east], destinations: [{ match: "queue:shop", home: "till" }] });
  run("a", "pub", "queue:shop", "first");
  await page.locator("#queue-table tr", { hasText: /queue:shop.*till/ }).waitFor();
  await page.getByLabel("Message ID").fill(run("a", "pub", "queue:shop", "second"));
  await page.keyboard.press("Enter");
  await page.locator("#hops tr", { hasText: /till @shop17received from a, round trip/ }).waitFor();

  await stop(shop);
  await row("shop17", /away/);

  // With no bridge left, it is still drawn.
  edit({ brokers: [hub, east] });
  await row("shop17", /removed/);
  await page.getByText("3 brokers · 0 of 1 bridge up").waitFor();
  assert.equal(await page.locator(".broker").count(), 3);
  await page.locator("#findings").getByText("site shop17 has been removed").waitFor();
  await screenshot("sites-removed");
});
