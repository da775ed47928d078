// Looking at stored messages.

import assert from "node:assert/strict";
import { test } from "node:test";
import { network } from "./harness.js";

const { open, run, fill } = await network({ brokers: [{ name: "a" }] });

test("a header keeps its digits and its type", async (t) => {
  const headers = ["big:=9007199254740993", "least:=-9223372036854775807", "real:=1.0", "text=7"];
  run("a", "pub", "queue:headers", "x", ...headers.flatMap((it) => ["-H", it]));
  const { page, click } = await open(t);
  await click("Browse queue:headers");
  const shown = await page.locator("dialog td", { hasText: "big" }).innerText();
  assert.equal(shown, 'big: 9007199254740993\nleast: -9223372036854775807\nreal: 1.0\ntext: "7"');
});

test("a message shows its key, priority, correlation ID and deliveries", async (t) => {
  const options = ["--key", "table-4", "--priority", "7", "--correlation-id", "order-17"];
  run("a", "pub", "queue:options", "é".repeat(1500), ...options);
  run("a", "sub", "queue:options", "--nack", "--count", "1");
  const { page, click } = await open(t);
  await click("Browse queue:options");
  const shown = await page.locator("dialog tbody tr").innerText();
  for (const expected of [
    "key: table-4",
    "priority: 7",
    "correlation ID: order-17",
    "failed deliveries: 1",
    "This is only its start.",
  ]) {
    assert.ok(shown.includes(expected), `${expected} is not in ${shown}`);
  }
});

test("browsing says that more follow, and goes on to the end", async (t) => {
  fill("queue:long", 120);
  run("a", "pub", "queue:long", "the needle", "-H", "region=eu");
  const { page, click, button, screenshot } = await open(t);
  const dialog = page.getByRole("dialog");
  /** @param {string} status @param {string} first */
  const shows = async (status, first) => {
    await dialog.getByText(status).waitFor();
    await dialog.locator("tbody tr").first().getByText(first, { exact: true }).waitFor();
  };
  await click("Browse queue:long");
  await shows("Messages 1 to 50. More follow.", "message 1");
  await screenshot("browse-pages", false);
  await click("Next page");
  await shows("Messages 51 to 100. More follow.", "message 51");
  // The focus has stayed on the button.
  await page.keyboard.press("Enter");
  await shows("Messages 101 to 121. There are no more.", "message 101");
  assert.ok(await button("Next page").isDisabled());
  await click("Previous page");
  await shows("Messages 51 to 100.", "message 51");

  await page.getByLabel("Selector").fill("region = 'eu'");
  await page.keyboard.press("Enter");
  await shows("Messages 1 to 1. There are no more.", "the needle");
  await page.setViewportSize({ width: 640, height: 800 });
  await screenshot("browse-narrow", false);
  await page.getByLabel("Selector").fill("region =");
  await page.keyboard.press("Enter");
  await dialog.getByText(/They cannot be read: .*selector/).waitFor();
});
