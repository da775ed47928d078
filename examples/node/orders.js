// A worker for queue:orders.new, made of broker.proto. docs/workers.md explains it.
//
//   node orders.js [HOST:PORT]

import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

/** @import { ProtoGrpcType } from "./types/broker.js" */
/** @import { Delivery__Output as Delivery } from "./types/spanmq/v1/Delivery.js" */

const proto = fileURLToPath(new URL("../../api/proto/spanmq/v1/broker.proto", import.meta.url));
/** @type {unknown} */
const loaded = grpc.loadPackageDefinition(loadSync(proto, { defaults: true }));
const { Broker } = /** @type {ProtoGrpcType} */ (loaded).spanmq.v1;
// Pings find a connection that has died in silence.
const broker = new Broker(process.argv[2] ?? "localhost:7400", grpc.credentials.createInsecure(), {
  "grpc.keepalive_time_ms": 20_000,
});

// After these, a new subscription brings back whatever was not acknowledged. The last is a stale
// token: an order timed out, and those that wait behind it here may have gone to another worker.
const RETRY = [
  grpc.status.UNAVAILABLE,
  grpc.status.DEADLINE_EXCEEDED,
  grpc.status.FAILED_PRECONDITION,
];

/**
 * May run more than once for an order, so a repeat must be harmless.
 * @param {Buffer} body
 */
async function work(body) {
  const { item } = JSON.parse(body.toString());
  if (!item) throw new Error("it has no item");
  await promisify(process.stdout.write.bind(process.stdout))(`invoiced ${item}\n`);
}

/** @param {Delivery} delivery */
async function handle({ id, body, token }) {
  /** @type {"Ack" | "Nack"} */
  let settle = "Ack";
  try {
    await work(body);
  } catch (error) {
    console.error(`order ${id} failed:`, JSON.stringify(String(error)));
    settle = "Nack";
  }
  /** @type {grpc.ServiceError | null} */
  const error = await new Promise((done) =>
    broker[settle]({ tokens: [token] }, { deadline: Date.now() + 30_000 }, done),
  );
  if (error) throw error;
}

/** Returns when the broker says to stay away. */
async function consume() {
  const stream = broker.Consume();
  stream.write({ subscribe: { destination: "queue:orders.new" } });
  try {
    for await (const response of stream) {
      if (response.quit) return;
      for (const delivery of response.deliveries) await handle(delivery);
    }
  } finally {
    stream.on("error", () => {}).cancel();
  }
}

for (;;) {
  try {
    await consume();
    break;
  } catch (error) {
    const { code, details } = /** @type {grpc.ServiceError} */ (error);
    if (!RETRY.includes(code)) throw error;
    console.error("reconnecting:", details);
    await setTimeout(1000);
  }
}
broker.close();
