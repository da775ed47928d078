// The console's page, in a browser.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { after, test } from "node:test";
import { firstLine, launch, open } from "./harness.js";

const browser = await launch();
after(() => browser.close());

const SINGLE = { brokers: [{ name: "a" }], destinations: [{ match: "queue:*", maxDeliveries: 1 }] };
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

/** @param {import("playwright-core").Page} page @param {string} name */
const depthOf = (page, name) =>
  page
    .locator("#queue-table tr", { has: page.getByText(name, { exact: true }) })
    .locator("td")
    .nth(3);

/** Waits until no broker is cut off by the edge of the tree's pane. */
const wholeTree = (/** @type {import("playwright-core").Page} */ page) =>
  page.waitForFunction(() => {
    const { scrollWidth, clientWidth } = document.querySelector("#tree");
    return scrollWidth <= clientWidth;
  });

test("four brokers: rates, the leader, a standby link, a trace, and both themes", async (t) => {
  const { page, start, run, processes, screenshot } = await open(t, browser, MESH);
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

  const [pid] = processes("d").pids;
  process.kill(pid, "SIGSTOP");
  try {
    await page.locator('.broker.silent[data-key="d"]').waitFor();
    await page.getByText("broker d is out of reach").waitFor();
    await screenshot("four-trouble-narrow");
  } finally {
    process.kill(pid, "SIGCONT");
  }
});

test("a dead follower is marked and named, and a quick restart is not missed", async (t) => {
  const { page, processes } = await open(t, browser, MESH);
  await page.getByText("4 brokers · 3 of 3 bridges up").waitFor();
  assert.equal(await page.locator(".replica.down, .role.bad").count(), 0);

  process.kill(processes("d").pids[0], "SIGKILL");
  await page.locator('.broker[data-key="d"]', { hasText: "restarted" }).waitFor();

  const { pids, leader } = processes("b");
  const follower = (leader + 1) % 3;
  process.kill(pids[follower], "SIGSTOP");
  try {
    const replica = page.locator('.broker[data-key="b"] .replica').nth(follower);
    await replica.and(page.locator(".down")).waitFor();
    await page.locator("#findings").getByText(`replica ${follower} of broker b`).waitFor();
    assert.equal(await page.locator(".replica.down").count(), 1);
  } finally {
    process.kill(pids[follower], "SIGCONT");
  }
});

test("a redrive says what it kept", async (t) => {
  const { page, run } = await open(t, browser, SINGLE);
  run("a", "sub", "topic:t", "--durable", "d", "--count", "0");
  run("a", "pub", "topic:t", "x");
  run("a", "sub", "topic:t", "--durable", "d", "--reject", "--count", "1");
  run("a", "queue", "delete", "topic:t", "--durable", "d");
  for (const name of ["Redrive queue:dlq.t", "Redrive"]) {
    await page.getByRole("button", { name, exact: true }).click();
  }
  await page.getByText("Sent 0 dead letters back. Kept 1 dead letter: ").waitFor();
});

test("browse, redrive, purge and quit, with the keyboard alone", async (t) => {
  const { page, start, run } = await open(t, browser, SINGLE);
  /** @param {string} name */
  const tabTo = async (name) => {
    const target = page.getByRole("button", { name, exact: true });
    await target.waitFor();
    for (let presses = 0; presses < 40; presses += 1) {
      if (await target.evaluate((it) => it === document.activeElement)) return;
      await page.keyboard.press("Tab");
    }
    assert.fail(`Tab does not reach ${name}`);
  };
  /** @param {string[]} names */
  const press = async (...names) => {
    for (const name of names) {
      await tabTo(name);
      await page.keyboard.press("Enter");
    }
  };
  run("a", "pub", "queue:orders", "one espresso");
  run("a", "sub", "queue:orders", "--nack", "--count", "1");

  await press("Browse queue:dlq.orders");
  await page.getByRole("dialog").getByText("one espresso").waitFor();
  await page.keyboard.press("Escape");
  await press("Redrive queue:dlq.orders", "Redrive");
  await page.getByText("Sent 1 dead letter back.").waitFor();

  await tabTo("Purge queue:orders");
  run("a", "pub", "queue:orders", "one tea");
  run("a", "pub", "queue:a-new-first-row", "x");
  await depthOf(page, "queue:a-new-first-row").waitFor();
  // The focus has outlasted the update, and the first choice is the safe one.
  await page.keyboard.press("Enter");
  await page.getByRole("dialog", { name: "Purge queue:orders?" }).waitFor();
  await page.keyboard.press("Enter");
  await press("Purge queue:orders", "Purge");
  await page.getByText("Purged 2 messages.").waitFor();
  await depthOf(page, "queue:orders").getByText("0").waitFor();

  const subscriber = start("a", "sub", "topic:t");
  await firstLine(subscriber.stderr);
  const ended = once(subscriber, "exit");
  const { consumers } = JSON.parse(run("a", "clients", "-o", "json"));
  await press(`Quit ${consumers[0].id}`, "Quit");
  assert.equal((await ended)[0], 1);
});

test("names, headers and bodies stay text", async (t) => {
  const { page, run, screenshot } = await open(t, browser, SINGLE);
  const markup = '<img src=x onerror="document.title=1"><b>bold</b>';
  const name = "queue:<img/src=x/onerror=alert(1)&amp;";
  run("a", "pub", name, `${markup}\n${"long ".repeat(1000)}`, "-H", `<i>=${markup}`);
  run("a", "sub", "topic:t", "--durable", markup, "--count", "0");
  await page.getByText(`topic:t (${markup})`).waitFor();
  await page.locator("#findings").getByText(name).waitFor();
  await page.getByRole("button", { name: `Browse ${name}` }).click();
  await page.getByRole("dialog").getByText(`${markup} long long`).waitFor();
  await screenshot("browse");
  assert.equal(await page.locator("main img, main b, dialog img, dialog b, dialog i").count(), 0);
  await page.getByRole("dialog").getByRole("button", { name: "Trace" }).click();
  await page.locator("#hops").getByText(`published (${name})`).waitFor();
});

test("a JMS client is listed, counted and traced by its own IDs", async (t) => {
  const { page, run, processes, screenshot } = await open(t, browser, SINGLE);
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

test("another site cannot drive it or frame it, and it needs its key", async (t) => {
  const { origin, run } = await open(t, browser, SINGLE);
  run("a", "pub", "queue:orders", "one espresso");
  const site = createServer((_, response) => {
    response.setHeader("content-type", "text/html").end(`<iframe src="${origin}/"></iframe>`);
  }).listen(0, "127.0.0.1");
  await once(site, "listening");
  const other = await browser.newPage();
  t.after(() => other.close().then(() => site.close()));

  await other.goto(`http://127.0.0.1:${site.address().port}/`);
  assert.ok(!other.frames().some((frame) => frame.url().startsWith(origin)));
  await other.evaluate(async (api) => {
    const body = JSON.stringify({ call: "purge", name: "queue:orders" });
    for (const mode of ["cors", "no-cors"]) {
      const headers = { "content-type": "application/json" };
      await fetch(api, { method: "POST", mode, headers, body }).catch(() => {});
    }
  }, `${origin}/api`);
  assert.equal(run("a", "queue", "browse", "queue:orders"), "one espresso");

  await other.goto(origin);
  await other.getByRole("alert").getByText("open the whole link").waitFor();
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
    const { page, start, screenshot } = await open(t, browser, spec);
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
