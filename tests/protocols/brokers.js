// `spanmq dev` with the hub b, which is the default home, and the spokes a, c and d.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after } from "node:test";

const SPANMQ = process.env.SPANMQ ?? "spanmq";
export const PATIENCE_MS = 60_000;

/** An event's arguments. @param {import("node:events").EventEmitter} emitter @param {string} name */
export function next(emitter, name) {
  return once(emitter, name, { signal: AbortSignal.timeout(PATIENCE_MS) });
}

/** @param {string} text Ends with HOST:PORT. */
function addressIn(text) {
  const { hostname, port } = new URL(`tcp://${text.split(" ").at(-1)}`);
  return { host: hostname, port: Number(port) };
}

/**
 * Starts a network, which runs until the file's tests have ended.
 * @param {object} [spec] More of the manifest's `spec`.
 */
export async function network(spec = {}) {
  const folder = mkdtempSync(join(tmpdir(), "spanmq-protocols-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  const children = [];
  after(async () => {
    for (const child of children.reverse()) if (child.kill()) await once(child, "exit");
    rmSync(folder, { recursive: true });
  });
  /** Starts a command that goes on running, and gives its first line. @param {string[]} words */
  const start = async (...words) => {
    const child = spawn(SPANMQ, words, { stdio: ["ignore", "pipe", "ignore"] });
    children.push(child);
    return String((await next(createInterface(child.stdout), "line"))[0]);
  };

  const manifest = join(folder, "network.yaml");
  const head = { apiVersion: "spanmq.io/v1alpha1", kind: "BrokerNetwork" };
  const tree = {
    brokers: [..."abcd"].map((name) => ({ name })),
    links: [..."acd"].map((from) => ({ from, to: "b" })),
    defaultHome: "b",
  };
  const metadata = { name: "test" };
  writeFileSync(manifest, JSON.stringify({ ...head, metadata, spec: { ...tree, ...spec } }));
  assert.equal(await start("dev", "-f", manifest, "--data", folder, "--port", "0"), "ready");

  const { brokers } = JSON.parse(readFileSync(join(folder, "network.json"), "utf8"));
  /** @param {string} broker */
  const at = (broker) => ["-s", brokers[broker].addresses.join()];
  return {
    /** @param {string} broker */
    address: (broker) => addressIn(brokers[broker].addresses[0]),
    /** Starts one whose upstream is this broker. @param {string} broker @param {string[]} flags */
    sidecar: async (broker, ...flags) =>
      addressIn(await start("sidecar", ...at(broker), "--listen", "127.0.0.1:0", ...flags)),
    /** Runs a command at a, and gives what it has printed. @param {string[]} words */
    spanmq: (...words) =>
      execFileSync(SPANMQ, [...words, ...at("a")], { encoding: "utf8", timeout: PATIENCE_MS }),
  };
}
