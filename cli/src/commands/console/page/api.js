// The console's calls, and what they answer.

/**
 * @typedef {{from: string, to: string, state: "Up" | "Down" | "Standby", sent: number, received: number, roundTripMs?: number | null}} Bridge
 * @typedef {{inStep: boolean | null, node: string | null}} Member
 * @typedef {{name: string, site: string | null, address: string | null, replicas: number, leader: number | null, leadingSince: string | null, members: Member[]}} Broker
 * @typedef {{name: string, state: string | null, role: string, version: string | null}} Site
 * @typedef {{label: string, epoch: number, defaultHome: string, brokers: Broker[], bridges: Bridge[], sites: Site[]}} Topology
 * @typedef {{name: string, durable: string | null}} Target
 * @typedef {{depth: number, inflight: number, consumers: number, bytes: number}} Sizes
 * @typedef {{index: number, name: string, home: string, paused: boolean | null} & Record<keyof Sizes, number | null>} Partition
 * @typedef {Target & Sizes & {home: string, paused: boolean, purgeBound: string | null, takesDeadLetters: boolean | null, partitions?: Partition[]}} Listed
 * @typedef {Omit<Listed, "partitions"> & {partition?: {index: number, name: string}, isSilent?: boolean, isUnknown?: boolean}} Part
 *   A partition, or what one home has of a queue. It is unknown if its home has never answered.
 * @typedef {{name: string, home: string, messages: number, lastValues: number, bytes: number, readers: number, oldest: string | null, maxAge: string | null, maxBytes: number | null, keepLast: boolean, isSilent?: boolean}} Retained
 * @typedef {Part & {parts: Part[]}} Queue
 * @typedef {{name: string, broker: string, depth: number}} Outbox
 * @typedef {{id: string, role: string, broker: string, protocol: string, clientId: string, name: string, pod: string, address: string, destination: string, messages: number}} Client
 * @typedef {{broker: string, site: string | null, roundTripMs: number | null, event: string, peer: string | null, time: string, destination: string | null, consumer: string | null, protocol: string | null, clientId: string | null, detail: string | null}} Hop
 * @typedef {[name: string, value: string][]} Fields
 * @typedef {{id: string, properties: Fields, headers: Fields, body: string, isBase64: boolean, isCut: boolean, bodyBytes: number, isHeld: boolean}} Message
 * @typedef {{messages: Message[], next: string | null, gap?: string | null}} MessagePage
 * @typedef {{count: number, message: string}} Kept
 * @typedef {{cause: string, problem: string, fix: string}} Finding
 * @typedef {{protocol: string, clientId: string, broker: string, published: number, delivered: number}} ClientCounters
 * @typedef {{unreachable?: string[], lost?: string[], omitted?: number}} Lacks
 *
 * @typedef {object} Answers
 * @property {Lacks & Topology} topology
 * @property {Lacks & {brokers: Record<string, Record<string, number>>, clients?: ClientCounters[], moreClients?: number}} stats
 * @property {Lacks & {queues: Listed[], outboxes: Outbox[], retained?: Retained[]}} queues
 * @property {Lacks & {producers: Client[], consumers: Client[]}} clients
 * @property {Lacks & {findings: Finding[]}} doctor
 * @property {Lacks & {id?: string, hops: Hop[], incomplete?: string, others?: {id: string}[]}} trace
 * @property {MessagePage} browse
 * @property {MessagePage} read
 * @property {{purged: number}} purge
 * @property {{redriven: number, kept?: Kept[]}} redrive
 * @property {{removed: number, kept?: Kept[]}} remove
 * @property {{moved: number, kept?: Kept[]}} move
 * @property {{released: number, kept?: Kept[]}} release
 * @property {null} pause
 * @property {null} resume
 * @property {{rewound: number, partial: boolean}} rewind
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
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answers[Name]>}
 */
export async function call(name, fields, signal) {
  const response = await fetch("/api", {
    method: "POST",
    headers: {
      authorization: `Bearer ${sessionStorage.getItem("key")}`,
      "content-type": "application/json",
    },
    body: JSON.stringify({ call: name, ...fields }),
    signal,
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
