// Repeats the calls that keep the page current, and says so when it is not.

import { call, reason } from "./api.js";
import { byId, show, withCode } from "./dom.js";

/**
 * @import {Answers} from "./api.js"
 * @typedef {{section: string, doubt?: () => void, failure: string | null, answeredAt: number}} Follower
 */

/** A broker answers within 2 s however silent the others are, so after this it is silent itself. */
const LATE_MS = 3000;

/** @type {Map<string, Follower>} By call. */
const followers = new Map();

/**
 * Each call has its own turn, so that a slow one holds up no other.
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {number} pauseMs
 * @param {string} section The ID of the part of the page that it fills.
 * @param {(answer: Answers[Name], askedAt: number) => void} take
 * @param {() => void} [doubt] Called while the last answer is out of date.
 */
export async function follow(name, pauseMs, section, take, doubt) {
  /** @type {Follower} */
  const follower = { section, doubt, failure: null, answeredAt: 0 };
  followers.set(name, follower);
  const late = () => {
    follower.failure ??= `the broker has not answered for ${LATE_MS / 1000} s`;
    showTrouble();
  };
  for (;;) {
    // A long list can rightly take longer, so only the topology is timed.
    const timer = name === "topology" ? setTimeout(late, LATE_MS) : undefined;
    const askedAt = performance.now();
    try {
      take(await call(name), askedAt);
      [follower.failure, follower.answeredAt] = [null, Date.now()];
    } catch (error) {
      follower.failure = reason(error);
    }
    clearTimeout(timer);
    showTrouble();
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}

function showTrouble() {
  const isSilent = !!followers.get("topology")?.failure;
  for (const { section, doubt, failure } of followers.values()) {
    const isStale = isSilent || !!failure;
    byId(section).classList.toggle("stale", isStale);
    if (isStale) doubt?.();
  }
  const failed = [...followers.values()].find((it) => it.failure);
  const since = failed?.answeredAt ? new Date(failed.answeredAt).toLocaleTimeString() : null;
  show(
    byId("trouble"),
    ...(failed ? withCode(`What is shown is not current: ${failed.failure}.`) : []),
    since && ` The last answer came at ${since}.`,
  );
}
