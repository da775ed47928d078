// The tree of brokers, its rates, and a trace over it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { firstLine, network } from "./harness.js";

const MESH = {
  brokers: [{ name: "a" }, { name: "b", replicas: 3 }, { name: "c" }, { name: "d" }],
  links: [
    { from: "a", to: "b" },
    { from: "c", to: "b" },
    { from: "d", to: "b" },
    { from: "c", to: "d", cost: 10 },
  ],
};

/** @param {number} count */
const lines = (count) => "2412.50\n".repeat(count);

/** Waits until no broker is cut off by the edge of the tree's pane. */
const wholeTree = (/** @type {import("playwright-core").Page} */ page) =>
  page.waitForFunction(() => {
    const { scrollWidth, clientWidth } = document.querySelector("#tree");
    return scrollWidth <= clientWidth;
  });

test("four brokers: rates, the leader, a standby link, a trace, and both themes", async (t) => {
  const { open, start, run, processes, frozen } = await network(MESH, t);
  const { page, screenshot } = await open(t);
  for (const broker of ["c", "d"]) {
    const subscriber = start(broker, "sub", "topic:prices.*");
    subscriber.stdout.resume();
    await firstLine(subscriber.stderr);
  }
  const worker = start("d", "sub", "queue:orders.eu");
  worker.stdout.resume();
  await firstLine(worker.stderr);
  for (const [broker, to, rate] of [
    ["a", "topic:prices.gold", "120"],
    ["c", "queue:orders.eu", "40"],
  ]) {
    const producer = start(broker, "pub", to, "--rate", rate);
    producer.stdout.resume();
    producer.stdin.end(lines(7000));
  }
  run("c", "sub", "topic:prices.>", "--durable", "audit", "--count", "0");

  await page.locator('[data-key="a b"] .rate', { hasText: /^\d+→ \/s$/ }).waitFor();
  await page.locator('[data-key="c b"] .rate', { hasText: /^←\d+ \d+→ \/s$/ }).waitFor();
  assert.equal(await page.locator(".link.Standby").count(), 1);
  const leads = (/** @type {Element[]} */ all) => all.findIndex((it) => it.matches(".leads"));
  const replicas = page.locator('.broker[data-key="b"] .replica');
  assert.equal(await replicas.evaluateAll(leads), processes("b").leader);
  assert.equal(await page.locator("#stats-table tbody tr").count(), 4);
  await page.getByText("waiting, and no consumer").waitFor();
  await page.waitForFunction(() => {
    const points = document.querySelector('[data-key*="audit"] polyline')?.getAttribute("points");
    return new Set(points?.split(" ").map((point) => point.split(",")[1])).size >= 6;
  });

  const id = run("a", "pub", "topic:prices.gold", "2413.10");
  await page.getByLabel("Message ID").fill(id);
  await page.keyboard.press("Enter");
  await page.locator('.broker[data-key="d"]', { hasText: "delivered" }).waitFor();
  assert.equal(await page.locator(".link.traced").count(), 3);
  assert.equal(await page.locator("#hops td", { hasText: /^delivered/ }).count(), 2);

  await wholeTree(page);

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await screenshot("four-light");
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await screenshot("four-dark");
  await page.getByRole("button", { name: "Light or dark" }).click();
  assert.equal(await background(), light);

  await page.getByLabel("Message ID").fill("0000000000000001-1");
  await page.keyboard.press("Enter");
  await page.getByText("it is too old, or was not published").waitFor();
  assert.equal(await page.locator(".link.traced").count(), 0);

  // Before the fault, since a rewire around it can make a chain that is too long to fit.
  await page.setViewportSize({ width: 700, height: 900 });
  await wholeTree(page);

  await frozen(processes("d").pids[0], async () => {
    await page.locator('.broker.silent[data-key="d"]').waitFor();
    await page.getByText("broker d is out of reach").waitFor();
    await screenshot("four-trouble-narrow");
  });
});

test("a dead follower is marked and named, and a quick restart is not missed", async (t) => {
  const { open, processes, frozen } = await network(MESH, t);
  const { page } = await open(t);
  await page.getByText("4 brokers · 3 of 3 bridges up").waitFor();
  assert.equal(await page.locator(".replica.down, .role.bad").count(), 0);

  process.kill(processes("d").pids[0], "SIGKILL");
  await page.locator('.broker[data-key="d"]', { hasText: "restarted" }).waitFor();

  const { pids, leader } = processes("b");
  const follower = (leader + 1) % 3;
  await frozen(pids[follower], async () => {
    const replica = page.locator('.broker[data-key="b"] .replica').nth(follower);
    await replica.and(page.locator(".down")).waitFor();
    await page.locator("#findings").getByText(`replica ${follower} of broker b`).waitFor();
    assert.equal(await page.locator(".replica.down").count(), 1);
  });
});

const shops = Array.from({ length: 43 }, (_, number) => `shop-${number + 1}`);
const regions = ["asia", "brazil", "eu-north", "eu-south", "us-east", "us-west"];
const brokers = ["a", ...regions, ...shops].map((name) => ({ name }));
const links = [
  ...regions.map((from) => ({ from, to: "a" })),
  ...shops.map((from, number) => ({ from, to: regions[Math.floor(number / 7.2)] })),
  { from: "eu-north", to: "eu-south", cost: 10 },
];

for (const [shape, spec] of Object.entries({ regions: { brokers, links }, star: { brokers } })) {
  test(`fifty brokers as ${shape} fit the window, and none covers another`, async (t) => {
    const { open, start } = await network(spec, t);
    const { page, screenshot } = await open(t);
    const subscriber = start("shop-40", "sub", "topic:t");
    await firstLine(subscriber.stderr);
    start("shop-3", "pub", "topic:t", "--rate", "20").stdin.end(lines(1000));
    await page.getByText("50 brokers · 49 of 49 bridges up").waitFor();
    await page.locator(".link.busy").nth(1).waitFor({ state: "attached" });

    const boxes = await page
      .locator(".broker rect, .rate:not(:empty)")
      .evaluateAll((all) => all.map((it) => it.getBoundingClientRect().toJSON()));
    assert.ok(boxes.length > 50);
    for (const [place, a] of boxes.entries()) {
      assert.ok(a.left >= 0 && a.right <= 1360 && a.bottom <= 900, JSON.stringify(a));
      for (const b of boxes.slice(0, place)) {
        assert.ok(a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top);
      }
    }
    await page.locator("#client-table").getByText("spanmq pub").waitFor();
    await page.emulateMedia({ colorScheme: "dark" });
    await screenshot(`fifty-${shape}`);

    await page.getByRole("button", { name: "Clear" }).focus();
    await page.keyboard.press("Tab");
    await page.locator("#chosen").getByText("Broker a: one replica").waitFor();
    await page.keyboard.press("ArrowDown");
    await page.locator("#chosen").getByText("Broker asia: one replica").waitFor();
    assert.equal(await page.locator(".link.Standby").count(), shape === "star" ? 48 : 1);
    await screenshot(`fifty-${shape}-chosen`);
  });
}
