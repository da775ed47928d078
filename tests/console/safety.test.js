// What users write stays text, and only the page itself can drive the console.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { browser, network, SINGLE } from "./harness.js";

const { open, origin, run } = await network(SINGLE);

test("names, headers and bodies stay text", async (t) => {
  const markup = '<img src=x onerror="document.title=1"><b>bold</b>';
  const name = "queue:<img/src=x/onerror=alert(1)&amp;";
  run("a", "pub", name, `${markup}\n${"long ".repeat(1000)}`, "-H", `<i>=${markup}`);
  run("a", "sub", "topic:t", "--durable", markup, "--count", "0");
  const { page, screenshot } = await open(t);
  await page.getByText(`topic:t (${markup})`).waitFor();
  await page.locator("#findings").getByText(name).waitFor();
  await page.getByRole("button", { name: `Browse ${name}` }).click();
  await page.getByRole("dialog").getByText(`${markup} long long`).waitFor();
  await screenshot("browse");
  assert.equal(await page.locator("main img, main b, dialog img, dialog b, dialog i").count(), 0);
  await page.getByRole("dialog").getByRole("button", { name: "Trace" }).click();
  await page.locator("#hops").getByText(`published (${name})`).waitFor();
});

test("another site cannot drive it or frame it, and it needs its key", async (t) => {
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
