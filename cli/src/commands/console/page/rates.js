// The messages a second on each bridge, from the counts in two answers.

/** @import {Answers} from "./api.js" */

/** How long a broker waits for a silent one, before it answers with the counts of the others. */
const SILENCE_MS = 2000;
/** Counts that are further apart say nothing of the rate now. */
const MAX_INTERVAL_MS = 10_000;

/** @type {Map<string, {count: number, since: string | null | undefined}>} By way. */
let counts = new Map();
let countedAt = 0;

/** Names one direction of a bridge. @param {string} from @param {string | null} to */
export const way = (from, to) => `${from} ${to}`;

/**
 * A bridge has a rate only if it was up in the answer before, too, with the same leader counting.
 * While it is down its counts are the other end's or zero, and a new leader counts from zero.
 * @param {Answers["topology"]} topology
 * @param {number} askedAt
 * @returns {Map<string, number>} By way.
 */
export function measure({ brokers, bridges, unreachable }, askedAt) {
  const [before, then] = [counts, countedAt];
  countedAt = Math.max(askedAt, performance.now() - (unreachable ? SILENCE_MS : 0));
  const leadingSince = new Map(brokers.map((it) => [it.name, it.leadingSince]));
  counts = new Map();
  for (const { from, to, sent, received } of bridges.filter((it) => it.state === "Up")) {
    counts.set(way(from, to), { count: sent, since: leadingSince.get(from) });
    counts.set(way(to, from), { count: received, since: leadingSince.get(from) });
  }
  const rates = new Map();
  for (const [key, { count, since }] of counts) {
    const old = before.get(key);
    if (old && old.since === since && old.count <= count && countedAt - then <= MAX_INTERVAL_MS) {
      rates.set(key, Math.ceil((1000 * (count - old.count)) / (countedAt - then)));
    }
  }
  return rates;
}
