// The live tree: brokers, their leaders, the bridges with their rates, and a trace over them.

import { byId, compact, counted, h, show } from "./dom.js";
import { layOut } from "./layout.js";
import { measure, way } from "./rates.js";
import { inMs, showSites } from "./sites.js";

/**
 * @import {Bridge, Broker, Hop, Topology} from "./api.js"
 * @import {Place} from "./layout.js"
 * @typedef {{x: number, y: number, width: number, side: number}} Box
 */

/** With more than this, only the chosen broker's are drawn. */
const MAX_STANDBY = 12;
/** Up to this many rows, there is room to spare. */
const FEW_ROWS = 6;
const MAX_NAME = 20;
const LETTER = 8;
const DOT = 11;
const MARGIN = 110;
/** A tree that is too wide shrinks this far, and then scrolls. */
const LEAST_SCALE = 0.75;
/** A trace shows these on the bridges, and the other events beside the brokers. */
const CROSSINGS = new Set(["forwarded", "received"]);
/** How long a broker is marked after a restart or a failover. */
const RESTART_MS = 60_000;

/** @type {Map<string, {since: string, changedAt: number}>} When each broker's leader began. */
const lives = new Map();
/** @type {Topology | null} */
let topology = null;
let lookedAt = 0;
let isCurrent = true;
/** @type {Map<string, number>} Messages a second, by way. */
let rates = new Map();
/** @type {Hop[]} */
let hops = [];
/** @type {string | null} */
let chosen = null;

/**
 * @param {import("./api.js").Answers["topology"]} latest
 * @param {number} askedAt
 */
export function showTopology(latest, askedAt) {
  rates = measure(latest, askedAt);
  for (const { name, leadingSince: since } of latest.brokers) {
    const known = lives.get(name);
    if (since && since !== known?.since)
      lives.set(name, { since, changedAt: known ? askedAt : -Infinity });
  }
  const isFirst = !topology;
  [topology, lookedAt, isCurrent] = [latest, askedAt, true];
  draw();
  showSites(latest);
  const view = byId("tree");
  if (isFirst) view.scrollLeft = (view.scrollWidth - view.clientWidth) / 2;
}

/** Stops saying that bridges are up and carry messages, until the next answer. */
export function doubtTopology() {
  [rates, isCurrent] = [new Map(), false];
  draw();
}

/** @param {Hop[]} path */
export function showPath(path) {
  hops = path;
  draw();
}

function draw() {
  if (!topology) return;
  const { brokers, bridges, defaultHome, epoch, label } = topology;
  // The tree's own bridges come first.
  const { places, links } = layOut(
    brokers.map((broker) => broker.name),
    bridges,
    brokers.find((it) => !it.site)?.name ?? defaultHome,
  );
  const rows = places.map((place) => place.row);
  const isRoomy = Math.max(...rows) - Math.min(...rows) < FEW_ROWS;
  const boxes = boxesOf(places, brokers, isRoomy);
  const spare = bridges.filter((bridge) => !links.has(bridge));
  /** @param {Bridge} it */
  const isShown = (it) =>
    spare.length <= MAX_STANDBY || it.state === "Down" || [it.from, it.to].includes(chosen ?? "");
  const all = [...boxes.values()];
  const [left, right] = [-1, 1].map((it) =>
    Math.max(...all.map((box) => it * box.x + box.width / 2)),
  );
  const [width, height] = [
    (left ?? 0) + (right ?? 0) + 2 * MARGIN,
    2 * Math.max(...all.map((box) => Math.abs(box.y))) + (isRoomy ? 110 : 60),
  ];
  const viewBox = `${-(left ?? 0) - MARGIN} ${-height / 2} ${width} ${height}`;
  const scale = Math.min(1, Math.max(LEAST_SCALE, (byId("tree").clientWidth - 1) / width));
  const size = { width: width * scale, height: height * scale, viewBox };
  const tabStop = boxes.has(chosen ?? "") ? chosen : places[0]?.name;
  const ordered = brokers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  show(
    byId("tree"),
    h(
      "svg",
      { class: "tree", ...size, role: "group", "aria-label": "Brokers" },
      h("g", {}, ...spare.filter(isShown).map((link) => standby(link, boxes))),
      h("g", {}, ...bridges.filter((it) => links.has(it)).map((it) => bridge(it, boxes))),
      h("g", {}, ...ordered.map((it) => node(it, boxes, it.name === tabStop, isRoomy))),
    ),
  );
  const up = bridges.filter((it) => it.state === "Up").length;
  const summary = `${counted(brokers.length, "broker")} · ${up} of ${counted(links.size, "bridge")} up`;
  show(
    byId("summary"),
    isCurrent
      ? `${summary} · ${spare.length} standby · default home ${defaultHome} · epoch ${epoch}`
      : "Its state is not known. This is how it was last seen.",
  );
  show(byId("label"), label);
  document.title = `${isCurrent ? "" : "No answer · "}${label} · spanmq`;
  const broker = brokers.find((it) => it.name === chosen);
  const standsBy = spare.length > MAX_STANDBY ? "Choose a broker to see its standby links." : "";
  const legend = `Rates are messages a second. Dashed links stand by. A filled dot is the replica that leads. ${standsBy}`;
  show(byId("chosen"), broker ? describe(broker) : legend);
}

/** @param {string} name */
const shorten = (name) =>
  name.length > MAX_NAME ? `${name.slice(0, 9)}…${name.slice(-10)}` : name;

/** @param {Broker} broker */
const title = ({ name, site }) => (site ? `${shorten(name)} @${shorten(site)}` : shorten(name));

/** @param {string} name */
const siteOf = (name) => topology?.brokers.find((it) => it.name === name)?.site;

/** @param {Broker} broker */
const dots = ({ replicas }) => (replicas > 1 ? replicas : 0);

/** @param {Place[]} places @param {Broker[]} brokers @param {boolean} isRoomy */
function boxesOf(places, brokers, isRoomy) {
  const width = Math.max(...brokers.map((it) => title(it).length * LETTER + dots(it) * DOT)) + 32;
  const columns = places.map((place) => place.column);
  const room = byId("tree").clientWidth - 1 - 2 * MARGIN - width;
  const fitting = room / Math.max(1, Math.max(...columns) - Math.min(...columns));
  const [across, down] = [Math.min(Math.max(fitting, width + 170), width + 280), isRoomy ? 76 : 30];
  return new Map(
    places.map(({ name, column, row }) => [
      name,
      { x: column * across, y: row * down, width, side: Math.sign(column) },
    ]),
  );
}

/** @param {Bridge} link @param {Map<string, Box>} boxes */
function standby({ from, to, state }, boxes) {
  const [a, b] = [boxes.get(from), boxes.get(to)];
  if (!a || !b) return null;
  // Between two on one side it bows outward, and between the sides it passes below the centre.
  const [out, sag] = a.side === b.side ? [a.side, 0] : [0, 60];
  const bow = out * Math.min(MARGIN, 40 + Math.abs(a.y - b.y) / 4);
  const [ax, bx] = [a.x + (out * a.width) / 2, b.x + (out * b.width) / 2];
  const d = `M${ax} ${a.y}C${ax + bow} ${a.y + sag} ${bx + bow} ${b.y + sag} ${bx} ${b.y}`;
  return h("path", { class: `link ${state}`, d }, h("title", {}, `${from} to ${to}: ${state}`));
}

/** @param {Bridge} link @param {Map<string, Box>} boxes */
function bridge({ from, to, state, roundTripMs }, boxes) {
  const [a, b] = [boxes.get(from), boxes.get(to)];
  if (!a || !b) return null;
  const [inner, outer] = Math.abs(a.x) < Math.abs(b.x) ? [a, b] : [b, a];
  const [west, east] = a.x < b.x ? [from, to] : [to, from];
  const { side } = outer;
  const [start, end] = [inner.x + (side * inner.width) / 2, outer.x - (side * outer.width) / 2];
  // The last stretch is level, and carries the rate.
  const bend = end - side * 110;
  const middle = (start + bend) / 2;
  const d = `M${start} ${inner.y}C${middle} ${inner.y} ${middle} ${outer.y} ${bend} ${outer.y}H${end}`;
  const [eastward, westward] = [rates.get(way(west, east)), rates.get(way(east, west))];
  const flows = [westward && `←${compact(westward)}`, eastward && `${compact(eastward)}→`].filter(
    Boolean,
  );
  const ways = [way(from, to), way(to, from)];
  const isTraced = hops.some((hop) => ways.includes(way(hop.broker, hop.peer)));
  const look = `link ${state}${flows.length > 0 ? " busy" : ""}${isTraced ? " traced" : ""}`;
  const place = { x: end - side * 8, y: outer.y - 10, "text-anchor": side > 0 ? "end" : "start" };
  const distance = roundTripMs && siteOf(from) !== siteOf(to) ? inMs(roundTripMs) : "";
  return h(
    "g",
    { "data-key": way(from, to) },
    h("path", { class: look, d }, h("title", {}, `${from} to ${to}: ${state}`)),
    state === "Up"
      ? h(
          "text",
          { class: "rate", ...place },
          flows.length > 0 ? `${flows.join(" ")} /s` : distance,
        )
      : h("text", { class: "rate bad", ...place }, state.toLowerCase()),
  );
}

/** @param {Broker} broker @param {Map<string, Box>} boxes @param {boolean} isTabStop @param {boolean} isRoomy */
function node(broker, boxes, isTabStop, isRoomy) {
  const { name, leader } = broker;
  const box = boxes.get(name);
  if (!box) return null;
  const own = hops.filter((hop) => hop.broker === name);
  const events = [...new Set(own.map((hop) => hop.event))].filter((event) => !CROSSINGS.has(event));
  const looks = [
    leader === null && "silent",
    own.length > 0 && "traced",
    name === chosen && "chosen",
  ];
  const [half, height] = [box.width / 2, isRoomy ? 36 : 22];
  const replicas = Array.from({ length: dots(broker) }, (_, number) =>
    h("circle", {
      class: `replica${number === leader ? " leads" : ""}${broker.members[number]?.inStep === false ? " down" : ""}`,
      cx: half - 4 - (dots(broker) - number) * DOT,
      r: 3.5,
    }),
  );
  const isBeside = !isRoomy && box.side !== 0;
  const place = isBeside
    ? { x: box.side * (half + 6), y: 0, "text-anchor": box.side > 0 ? "start" : "end" }
    : { x: 0, y: height / 2 + 12, "text-anchor": "middle" };
  const told = (isBeside ? events.slice(-1) : events).join(", ");
  const hasRestarted = !told && lookedAt - (lives.get(name)?.changedAt ?? -Infinity) < RESTART_MS;
  const trouble = leader === null ? "no answer" : hasRestarted && "restarted";
  return h(
    "g",
    {
      class: ["broker", ...looks.filter(Boolean)].join(" "),
      "data-key": name,
      transform: `translate(${box.x} ${box.y})`,
      tabindex: isTabStop ? 0 : -1,
      role: "img",
    },
    h("title", {}, describe(broker)),
    h("rect", { x: -half, y: -height / 2, width: box.width, height, rx: 7 }),
    h("text", { x: (-dots(broker) * DOT) / 2, "text-anchor": "middle" }, title(broker)),
    trouble
      ? h("text", { class: "role bad", ...place }, trouble)
      : h("text", { class: "role traced", ...place }, told),
    ...replicas,
  );
}

/** @param {Broker} broker */
function describe({ name, site, address, replicas, leader, leadingSince, members }) {
  const own = (topology?.bridges ?? []).filter((it) => it.from === name || it.to === name);
  const links = ["Up", "Down", "Standby"].flatMap((state) => {
    const peers = own
      .filter((it) => it.state === state)
      .map((it) => (it.from === name ? it.to : it.from));
    const named = peers.length > 8 ? "" : `, to ${peers.join(", ")}`;
    return peers.length > 0 ? [`${state}: ${counted(peers.length, "link")}${named}.`] : [];
  });
  const leads = replicas > 1 ? `replica ${leader} leads, of ${replicas}` : "one replica";
  const places = members.flatMap(({ inStep, node }, number) => {
    const state = [inStep === false && "is out of step", node && `is on node ${node}`].filter(
      Boolean,
    );
    return state.length > 0 ? [`Replica ${number} ${state.join(", and ")}.`] : [];
  });
  const since = leadingSince
    ? [`It has served since ${new Date(leadingSince).toLocaleString()}.`]
    : [];
  return [
    `Broker ${name}: ${leader === null ? "no answer" : leads}.`,
    ...(site ? [`It is in site ${site}.`] : []),
    ...(address ? [`It is exposed at ${address}.`] : []),
    ...links,
    ...places,
    ...since,
  ].join(" ");
}

new ResizeObserver(() => requestAnimationFrame(draw)).observe(byId("tree"));

byId("tree").addEventListener("focusin", ({ target }) => {
  chosen = target instanceof Element ? target.getAttribute("data-key") : null;
  draw();
});

byId("tree").addEventListener("focusout", ({ relatedTarget }) => {
  if (relatedTarget instanceof SVGElement) return;
  chosen = null;
  draw();
});

// The tree is one stop of the Tab key, and the arrows go through its brokers.
byId("tree").addEventListener("keydown", (event) => {
  if (!(event.target instanceof SVGElement) || !event.key.startsWith("Arrow")) return;
  const isBack = event.key === "ArrowUp" || event.key === "ArrowLeft";
  const next = isBack ? event.target.previousElementSibling : event.target.nextElementSibling;
  if (next instanceof SVGElement) next.focus();
  event.preventDefault();
});
