// A network under `spanmq dev`, its console, and pages that are open on it.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { connect } from "node:http2";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after } from "node:test";
import { chromium } from "playwright-core";

const SPANMQ = process.env.SPANMQ ?? "spanmq";
const PATIENCE_MS = 60_000;

export const SINGLE = {
  brokers: [{ name: "a" }],
  destinations: [{ match: "queue:*", maxDeliveries: 1 }],
};

export const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--disable-quic", "--disable-gpu"],
});
after(() => browser.close());

/** @param {import("node:stream").Readable} stream @returns {Promise<string>} */
export async function firstLine(stream) {
  const signal = AbortSignal.timeout(2 * PATIENCE_MS);
  return (await once(createInterface(stream), "line", { signal }))[0];
}

/** @param {import("node:child_process").ChildProcess} child */
export async function stop(child) {
  if (child.kill()) await once(child, "exit");
}

/**
 * Starts a network, and a console on its broker `a`.
 * @param {{brokers: {site?: string}[]}} spec
 * @param {import("node:test").TestContext} [test] Ends with this, or else with the file's tests.
 */
export async function network(spec, test) {
  const folder = mkdtempSync(join(tmpdir(), "spanmq-console-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  const children = [];
  const end = async () => {
    for (const child of children.reverse()) await stop(child);
    rmSync(folder, { recursive: true });
  };
  if (test) test.after(end);
  else after(end);

  const manifest = join(folder, "network.yaml");
  const header = { apiVersion: "spanmq.io/v1alpha1", kind: "BrokerNetwork" };
  /** @param {object} spec */
  const edit = (spec) =>
    writeFileSync(manifest, JSON.stringify({ ...header, metadata: { name: "demo" }, spec }));
  edit(spec);
  // Only with TLS does `dev` leave a site's brokers to that site.
  const hasSites = spec.brokers.some((broker) => broker.site);
  const [tls, trust] = hasSites ? [["--tls"], ["--ca", join(folder, "tls/ca.crt")]] : [[], []];
  const dev = spawn(SPANMQ, ["dev", "-f", manifest, "--port", "0", "--data", folder, ...tls], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  children.push(dev);
  assert.equal(await firstLine(dev.stdout), "ready");

  /** @param {string} broker @returns {{addresses: string[], pids: number[], leader: number}} */
  const processes = (broker) =>
    JSON.parse(readFileSync(join(folder, "network.json"), "utf8")).brokers[broker];
  /** @param {string} broker @param {string[]} words */
  const at = (broker, words) => [...words, ...trust, "-s", processes(broker).addresses.join()];
  /** @param {string} broker @param {string[]} words */
  const start = (broker, ...words) => {
    const child = spawn(SPANMQ, at(broker, words));
    children.push(child);
    return child;
  };
  /** @param {string[]} words @param {string} [input] */
  const exec = (words, input) =>
    execFileSync(SPANMQ, words, { encoding: "utf8", stdio: "pipe", input }).trim();
  /** @param {string} broker @param {string[]} words */
  const run = (broker, ...words) => exec(at(broker, words));
  /**
   * Publishes "message 1", "message 2" and so on.
   * @param {string} destination @param {number} count @param {string[]} flags
   */
  const fill = (destination, count, ...flags) => {
    const lines = Array.from({ length: count }, (_, number) => `message ${number + 1}\n`);
    exec(at("a", ["pub", destination, ...flags]), lines.join(""));
  };
  /** @param {string[]} destinations */
  const publishToEach = (destinations) => publishEmpty(processes("a").addresses[0], destinations);
  /**
   * Stops a process for as long as something takes.
   * @param {number} pid @param {() => Promise<unknown>} meanwhile
   */
  const frozen = async (pid, meanwhile) => {
    process.kill(pid, "SIGSTOP");
    await meanwhile().finally(() => process.kill(pid, "SIGCONT"));
  };

  /** Invites a site, and runs it. @param {string} site */
  const joinAs = (site) => {
    const flags = ["--invitation", "-", "--port", "0", "--data", join(folder, `site-${site}`)];
    const child = spawn(SPANMQ, ["join", ...flags], { stdio: ["pipe", "ignore", "ignore"] });
    children.push(child);
    child.stdin.end(run("a", "invite", site));
    return child;
  };

  const link = await firstLine(start("a", "console", "--port", "0").stdout);
  /** @param {import("node:test").TestContext} test */
  const open = (test) => openPage(test, link);
  const { origin } = new URL(link);
  return { dev, origin, open, start, run, fill, publishToEach, processes, frozen, edit, joinAs };
}

/**
 * Publishes an empty message to each, over one connection: a command for each would take long.
 * @param {string} address @param {string[]} destinations Each is under 100 bytes.
 */
async function publishEmpty(address, destinations) {
  const session = connect(`http://${address}`);
  /** A protobuf message whose field 1 has these bytes. @param {Buffer} bytes */
  const wrapped = (bytes) => Buffer.concat([Buffer.from([10, bytes.length]), bytes]);
  /** @param {string} destination */
  const publish = async (destination) => {
    const request = wrapped(wrapped(Buffer.from(destination)));
    const call = session.request({
      ":method": "POST",
      ":path": "/spanmq.v1.Broker/Publish",
      "content-type": "application/grpc",
    });
    call.end(Buffer.concat([Buffer.from([0, 0, 0, 0, request.length]), request])).resume();
    const signal = AbortSignal.timeout(PATIENCE_MS);
    assert.equal((await once(call, "trailers", { signal }))[0]["grpc-status"], "0");
  };
  await Promise.all(destinations.map(publish)).finally(() => session.destroy());
}

/**
 * The page closes with the test, which fails if the page has thrown or has fetched from elsewhere.
 * @param {import("node:test").TestContext} test
 * @param {string} link
 */
async function openPage(test, link) {
  /** @type {string[]} */
  const faults = [];
  const page = await browser.newPage({ viewport: { width: 1360, height: 900 } });
  page.setDefaultTimeout(PATIENCE_MS);
  test.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  const { origin } = new URL(link);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (it) => it.url().startsWith(origin) || faults.push(it.url()));
  page.on("console", (it) => it.text().includes("Security Policy") && faults.push(it.text()));
  await page.goto(link);

  /** @param {string} name */
  const button = (name) => page.getByRole("button", { name, exact: true });
  return {
    page,
    button,
    /** Clicks each of these buttons in turn. @param {string[]} names */
    click: async (...names) => {
      for (const name of names) await button(name).click();
    },
    /** A queue's row. @param {string} name */
    row: (name) => page.locator("#queue-table tr", { has: page.getByText(name, { exact: true }) }),
    /** @param {string} name @param {boolean} fullPage */
    screenshot: (name, fullPage = true) =>
      page.screenshot({ path: `target/console/${name}.png`, fullPage }),
  };
}

/**
 * Waits until a queue's row shows this depth.
 * @param {import("playwright-core").Locator} row @param {number} depth
 */
export function hasDepth(row, depth) {
  return row.locator("td").nth(3).getByText(depth.toLocaleString("en"), { exact: true }).waitFor();
}
