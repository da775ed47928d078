// Looking at stored messages, and acting on single ones.

import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { network, stop } from "./harness.js";

const { open, run, start, fill } = await network({ brokers: [{ name: "a" }] });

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

test("messages are removed and moved, one by one and by selector", async (t) => {
  const id = (/** @type {string[]} */ ...words) => run("a", "pub", "queue:mixed", ...words);
  const [bad, odd] = [id("bad"), id("odd", "--delay", "1h"), id("good")];
  fill("queue:mixed", 60, "-H", "region=eu");
  fill("queue:mixed", 3, "-H", "region=us");
  const { page, click, button } = await open(t);
  /** @param {string} to */
  const moveTo = async (to) => {
    await page.getByRole("textbox", { name: "To", exact: true }).fill(to);
    await page.keyboard.press("Enter");
  };
  /** @param {string} selector */
  const select = async (selector) => {
    await page.getByLabel("Selector").fill(selector);
    await page.keyboard.press("Enter");
  };
  await click("Browse queue:mixed", `Remove ${bad}`, "Remove");
  await page.getByText("Removed 1 message.").waitFor();
  // The next message has taken its place, and the focus.
  await button(`Trace ${odd}`).and(page.locator(":focus")).waitFor();

  await click(`Move ${odd}`);
  await moveTo("parked");
  const question = page.getByRole("dialog", { name: `Move ${odd}?` });
  await question.getByText(/^Moving .* failed: .*parked/).waitFor();
  assert.equal(await question.locator("input:focus").inputValue(), "parked");
  assert.doesNotMatch(await question.innerText(), /`/);
  await moveTo("queue:parked");
  await page.getByText("Moved 1 message to queue:parked.").waitFor();

  await select("region = 'eu'");
  await click("Remove matching", "Remove");
  await page.getByText("Removed 60 messages.").waitFor();
  await page.getByText("None is found.").waitFor();
  await select("region = 'us'");
  await click("Move matching");
  await moveTo("queue:parked");
  await page.getByText("Moved 3 messages to queue:parked.").waitFor();
  const bodies = (/** @type {string} */ name) => run("a", "queue", "browse", name).split("\n");
  assert.deepEqual(bodies("queue:mixed"), ["good"]);
  assert.deepEqual(bodies("queue:parked"), ["odd", "message 1", "message 2", "message 3"]);
});

test("a message shows its times and its holder, from whom it can be released", async (t) => {
  run("a", "pub", "queue:held", "later", "--delay", "1h", "--ttl", "2h");
  const [first] = ["first", "second"].map((body) => run("a", "pub", "queue:held", body));
  const holder = start("a", "sub", "queue:held", "--no-ack", "--timeout", "60s");
  const lines = createInterface(holder.stdout)[Symbol.asyncIterator]();
  const nextLine = async () => (await lines.next()).value;
  assert.deepEqual([await nextLine(), await nextLine()], ["first", "second"]);
  const { page, click, screenshot } = await open(t);
  await click("Browse queue:held");
  const rows = page.locator("dialog tbody tr");
  const shown = await rows.first().innerText();
  const [published, due, expires] = ["published", "due", "expires"].map((name) =>
    Date.parse(shown.match(`${name}: (.*)`)?.[1]),
  );
  const hours = [due, expires].map((time) => Math.round((time - published) / 3_600_000));
  assert.deepEqual(hours, [1, 2], shown);
  const { consumers } = JSON.parse(run("a", "clients", "-o", "json"));
  assert.equal(await rows.getByText(`held by: ${consumers[0].id}, spanmq sub`).count(), 2);

  await click(`Release ${first}`, "Release");
  await page.getByText("Released 1 message.").waitFor();
  assert.equal(await nextLine(), "first");
  await screenshot("browse-held", false);
  await click("Close", "Release queue:held", "Release");
  await page.getByText("Released 2 messages.").waitFor();
  assert.deepEqual([await nextLine(), await nextLine()], ["first", "second"]);
  await stop(holder);
});
