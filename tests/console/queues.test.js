// The table of queues and the findings, in a network that has hundreds of queues.

import assert from "node:assert/strict";
import { test } from "node:test";
import { network } from "./harness.js";

// Each home and the broker that is asked have a limit on findings. With three homes, all are met.
const { open, run, publishToEach } = await network({
  brokers: [{ name: "a" }, { name: "b" }, { name: "c" }],
  destinations: ["a", "b", "c"].map((home) => ({ match: `queue:idle.${home}.>`, home })),
});
const LONG = `queue:a.${"very-long-name.".repeat(8)}end`;
const ALL_LISTED = "These are the first 200 of 306 queues.";
const idle = Array.from(
  { length: 300 },
  (_, number) => `queue:idle.${"abc"[number % 3]}.${number}`,
);
await publishToEach([...idle, "queue:Orders.eu", "queue:orders.us.east", "queue:poison"]);
run("a", "pub", LONG, "x");
run("a", "sub", "queue:poison", "--reject", "--count", "1");
run("a", "sub", "topic:orders.>", "--durable", "Audit", "--count", "0");

test("300 idle queues do not crowd dead letters out of the findings", async (t) => {
  const { page, screenshot } = await open(t);
  const findings = page.locator("#findings");
  await findings.getByText("queue:dlq.poison holds 1 dead letter").click();
  assert.equal(await findings.getByText("and no consumer").count(), 1);
  assert.ok(await findings.evaluate((it) => it.scrollHeight <= it.clientHeight));
  await findings.getByText("204 more of these kinds are not listed.").waitFor();
  await screenshot("findings");
  await findings.getByRole("button", { name: "Show 98 more like it" }).click();
  assert.equal(await findings.getByText("and no consumer").count(), 99);
});

test("the filter ignores case, takes patterns, and says when it misses", async (t) => {
  const { page } = await open(t);
  await page.getByText(ALL_LISTED).waitFor();
  const [eu, east, audit] = ["queue:Orders.eu", "queue:orders.us.east", "topic:orders.> (Audit)"];
  for (const [filter, expected] of Object.entries({
    ORDERS: [eu, east, audit],
    audit: [audit],
    "orders.*": [eu, audit],
    "queue:orders.>": [eu, east],
    "Queue:*.us.*": [east],
    "ord*east": [east],
    "idle.*.299": ["queue:idle.c.299"],
    "[(": [],
  })) {
    await page.getByLabel("Filter queues").fill(filter);
    assert.deepEqual(await page.locator("#queue-table td.name").allInnerTexts(), expected, filter);
  }
  assert.match(await page.locator("#queues").innerText(), /“\[\(” matches none of 306 queues\.$/);
});

test("a table is one stop of the Tab key, and the arrows go through it", async (t) => {
  const { page, row } = await open(t);
  await page.getByText(ALL_LISTED).waitFor();
  /** @param {string[]} keys Gives the label of what then has the focus. */
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
    return page.evaluate(() => document.activeElement.ariaLabel);
  };
  await page.getByLabel("Filter clients").focus();
  assert.equal(await press("Shift+Tab"), "Browse queue:Orders.eu");
  assert.equal(await press("ArrowDown", "ArrowRight", "ArrowRight"), `Purge ${LONG}`);
  assert.equal(await press("Tab"), "Filter clients");
  const samples = () => row(LONG).locator("polyline").getAttribute("points");
  for (const before = await samples(); before === (await samples()); );
  // It is where it was left, also after an update.
  assert.equal(await press("Shift+Tab"), `Purge ${LONG}`);
  assert.match(await press("End"), /^Purge queue:idle\.b\./);
  assert.equal(await press("Home"), "Purge queue:Orders.eu");
});

test("at 640 px a queue's name is in sight beside its actions", async (t) => {
  const { page, row, button, screenshot } = await open(t);
  await page.setViewportSize({ width: 640, height: 800 });
  await button(`Purge ${LONG}`).scrollIntoViewIfNeeded();
  for (const part of [row(LONG).getByText(LONG), button(`Purge ${LONG}`)]) {
    const { x, width } = await part.boundingBox();
    assert.ok(x >= 0 && x + width <= 640, `${x} + ${width}`);
  }
  for (const pane of ["html", "#queue-table"]) {
    assert.ok(await page.locator(pane).evaluate((it) => it.scrollWidth <= it.clientWidth), pane);
  }
  await screenshot("narrow");
});
