// The sites of a network that has any, below its tree.

import { byId, show } from "./dom.js";
import { table } from "./table.js";

/** @import {Site, Topology} from "./api.js" */

/** @type {Record<string, string>} */
const STATES = {
  Attached: "attached",
  Away: "away",
  Invited: "invited",
  NotInvited: "not invited",
  Removed: "removed",
};

/** @param {number} ms */
export const inMs = (ms) => `${ms < 10 ? ms.toFixed(1) : Math.round(ms)} ms`;

/** @param {Topology} topology */
export function showSites({ sites, brokers, bridges }) {
  const siteOf = new Map(brokers.map((it) => [it.name, it.site]));
  /** @param {Site} site */
  const ways = ({ name }) =>
    bridges.flatMap(({ from, to, state, roundTripMs }) => {
      const isOut = siteOf.get(from) === name && siteOf.get(to) !== name;
      const isIn = siteOf.get(to) === name && siteOf.get(from) !== name;
      if (state !== "Up" || !roundTripMs || !(isOut || isIn)) return [];
      return [`${inMs(roundTripMs)} to ${isOut ? to : from}`];
    });
  /** @param {Site} site */
  const own = ({ name }) => brokers.filter((it) => it.site === name).map((it) => it.name);
  byId("sites").hidden = sites.length === 0;
  show(
    byId("sites"),
    sites.length > 0 &&
      table(
        // Those that need somebody come first.
        sites.toSorted((a, b) => Number(a.state === "Attached") - Number(b.state === "Attached")),
        (site) => site.name,
        [
          ["Site", "", (site) => site.name],
          ["State", "", (site) => STATES[site.state ?? ""] ?? "not known"],
          ["Role", "", (site) => site.role.toLowerCase()],
          ["Version", "", (site) => site.version],
          ["Brokers", "", (site) => own(site).join(", ")],
          ["Round trip", "", (site) => ways(site).slice(0, 3).join(", ")],
        ],
        { most: 256 },
      ),
  );
}
