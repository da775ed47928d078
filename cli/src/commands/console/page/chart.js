// Each queue's depth over the last minutes, with a gap where it was not known.

import { h } from "./dom.js";

const SHORTEST_MS = 30_000;
const KEPT_MS = 600_000;
const MAX_CHARTS = 1000;
const [WIDTH, HEIGHT] = [160, 26];

/** @typedef {[time: number, depth: number | null]} Sample */

/** @type {Map<string, Sample[]>} */
let charts = new Map();

/**
 * Adds a sample to each chart, and forgets the charts that are not named.
 * @param {[key: string, depth: number | null][]} depths The first are kept, if they are too many.
 */
export function recordDepths(depths) {
  const now = Date.now();
  charts = new Map(
    depths.slice(0, MAX_CHARTS).map(([key, depth]) => {
      const samples = (charts.get(key) ?? []).filter(([time]) => time > now - KEPT_MS);
      return [key, [...samples, [now, depth]]];
    }),
  );
}

/** Ends each chart's line, so that none is drawn through a time with no answers. */
export function interruptCharts() {
  for (const samples of charts.values()) {
    if (samples.at(-1)?.[1] !== null) samples.push([Date.now(), null]);
  }
}

/** @param {string} key */
export function chart(key) {
  const samples = charts.get(key) ?? [];
  const [first, last] = [samples[0]?.[0] ?? 0, samples.at(-1)?.[0] ?? 0];
  const peak = Math.max(0, ...samples.map(([, depth]) => depth ?? 0));
  /** @param {number} time */
  const x = (time) =>
    (WIDTH * (1 - (last - time) / Math.max(SHORTEST_MS, last - first))).toFixed(1);
  /** @param {number} depth */
  const y = (depth) => (HEIGHT - 1 - ((HEIGHT - 3) * depth) / Math.max(1, peak)).toFixed(1);
  /** @type {[x: string, y: string][][]} */
  const lines = [[]];
  for (const [time, depth] of samples) {
    if (depth === null) lines.push([]);
    else lines.at(-1)?.push([x(time), y(depth)]);
  }
  const shapes = lines
    .filter((line) => line.length > 0)
    .flatMap((line) => {
      const [points, left, right] = [line.join(" "), line[0]?.[0], line.at(-1)?.[0]];
      const area = `${left},${HEIGHT} ${points} ${right},${HEIGHT}`;
      return [h("polygon", { points: area }), h("polyline", { points })];
    });
  return h(
    "svg",
    { class: "depth", width: WIDTH, height: HEIGHT, role: "img" },
    h("title", {}, `At most ${peak} in the last ${Math.round((last - first) / 1000)} s`),
    ...shapes,
  );
}
