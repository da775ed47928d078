// The console's calls, and what they answer.

/**
 * @typedef {{from: string, to: string, state: "Up" | "Down" | "Standby", sent: number, received: number}} Bridge
 * @typedef {{inStep: boolean | null, node: string | null}} Member
 * @typedef {{name: string, replicas: number, leader: number | null, leadingSince: string | null, members: Member[]}} Broker
 * @typedef {{label: string, epoch: number, defaultHome: string, brokers: Broker[], bridges: Bridge[]}} Topology
 * @typedef {{name: string, durable: string | null}} Target
 * @typedef {Target & {home: string, depth: number, inflight: number, consumers: number, bytes: number, isSilent?: boolean}} Part
 *   What one home has of a queue. It is silent if these are the last numbers that the home gave.
 * @typedef {Part & {parts: Part[]}} Queue
 * @typedef {{name: string, broker: string, depth: number}} Outbox
 * @typedef {{id: string, role: string, broker: string, protocol: string, clientId: string, name: string, pod: string, address: string, destination: string, messages: number}} Client
 * @typedef {{broker: string, event: string, peer: string | null, time: string, destination: string | null, consumer: string | null, protocol: string | null, clientId: string | null, detail: string | null}} Hop
 * @typedef {[name: string, value: string][]} Fields
 * @typedef {{id: string, properties: Fields, headers: Fields, body: string, isBase64: boolean, isCut: boolean, bodyBytes: number}} Message
 * @typedef {{cause: string, problem: string, fix: string}} Finding
 * @typedef {{protocol: string, clientId: string, broker: string, published: number, delivered: number}} ClientCounters
 * @typedef {{unreachable?: string[], lost?: string[], omitted?: number}} Lacks
 *
 * @typedef {object} Answers
 * @property {Lacks & Topology} topology
 * @property {Lacks & {brokers: Record<string, Record<string, number>>, clients?: ClientCounters[], moreClients?: number}} stats
 * @property {Lacks & {queues: Part[], outboxes: Outbox[]}} queues
 * @property {Lacks & {producers: Client[], consumers: Client[]}} clients
 * @property {Lacks & {findings: Finding[]}} doctor
 * @property {Lacks & {id?: string, hops: Hop[], incomplete?: string, others?: {id: string}[]}} trace
 * @property {{messages: Message[], next: string | null}} browse
 * @property {{purged: number}} purge
 * @property {{redriven: number, kept?: {count: number, message: string}[]}} redrive
 * @property {{id: string}} quit
 */

const KEY = /^#([\w-]{32})$/;

/** Moves the key out of the address bar, where it would be shown and shared. */
function takeKey() {
  const key = KEY.exec(location.hash)?.[1];
  if (key) {
    sessionStorage.setItem("key", key);
    history.replaceState(null, "", "/");
  }
}

takeKey();
addEventListener("hashchange", takeKey);

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {object} [fields]
 * @returns {Promise<Answers[Name]>}
 */
export async function call(name, fields) {
  const response = await fetch("/api", {
    method: "POST",
    headers: {
      authorization: `Bearer ${sessionStorage.getItem("key")}`,
      "content-type": "application/json",
    },
    body: JSON.stringify({ call: name, ...fields }),
  }).catch(() => {
    throw new Error("`spanmq console` does not answer");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
