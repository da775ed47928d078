// A network under `spanmq dev`, its console, and a page that is open on it.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const SPANMQ = process.env.SPANMQ ?? "spanmq";
const PATIENCE_MS = 60_000;

export function launch() {
  const args = ["--disable-quic", "--disable-gpu"];
  return chromium.launch({ executablePath: process.env.CHROMIUM, args });
}

/** @param {import("node:stream").Readable} stream @returns {Promise<string>} */
export async function firstLine(stream) {
  const signal = AbortSignal.timeout(2 * PATIENCE_MS);
  return (await once(createInterface(stream), "line", { signal }))[0];
}

/**
 * Everything ends with the test, which also fails if the page has thrown or has fetched from elsewhere.
 * @param {import("node:test").TestContext} test
 * @param {import("playwright-core").Browser} browser
 * @param {object} spec
 */
export async function open(test, browser, spec) {
  const folder = mkdtempSync(join(tmpdir(), "spanmq-console-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  const children = [];
  /** @type {string[]} */
  const faults = [];
  const page = await browser.newPage({ viewport: { width: 1360, height: 900 } });
  page.setDefaultTimeout(PATIENCE_MS);
  test.after(async () => {
    await page.close();
    for (const child of children.reverse()) {
      if (child.kill()) await once(child, "exit");
    }
    rmSync(folder, { recursive: true });
    assert.deepEqual(faults, []);
  });

  const manifest = join(folder, "network.yaml");
  const header = { apiVersion: "spanmq.io/v1alpha1", kind: "BrokerNetwork" };
  writeFileSync(manifest, JSON.stringify({ ...header, metadata: { name: "demo" }, spec }));
  const dev = spawn(SPANMQ, ["dev", "-f", manifest, "--port", "0", "--data", folder], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  children.push(dev);
  assert.equal(await firstLine(dev.stdout), "ready");

  /** @param {string} broker @returns {{addresses: string[], pids: number[], leader: number}} */
  const processes = (broker) =>
    JSON.parse(readFileSync(join(folder, "network.json"), "utf8")).brokers[broker];
  /** @param {string} broker @param {string[]} words */
  const at = (broker, words) => [...words, "-s", processes(broker).addresses.join()];
  /** @param {string} broker @param {string[]} words */
  const start = (broker, ...words) => {
    const child = spawn(SPANMQ, at(broker, words));
    children.push(child);
    return child;
  };
  /** @param {string} broker @param {string[]} words */
  const run = (broker, ...words) =>
    execFileSync(SPANMQ, at(broker, words), { encoding: "utf8", stdio: "pipe" }).trim();

  const link = await firstLine(start("a", "console", "--port", "0").stdout);
  const { origin } = new URL(link);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (it) => it.url().startsWith(origin) || faults.push(it.url()));
  page.on("console", (it) => it.text().includes("Security Policy") && faults.push(it.text()));
  await page.goto(link);
  /** @param {string} name */
  const screenshot = (name) =>
    page.screenshot({ path: `target/console/${name}.png`, fullPage: true });
  return { page, origin, start, run, processes, screenshot };
}
