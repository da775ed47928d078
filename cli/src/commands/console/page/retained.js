// What topics retain: a row for each rule, a look at the messages, and winding a subscription back.

import { call } from "./api.js";
import { selectorField } from "./browse.js";
import { askWhereTo, field } from "./dialog.js";
import { button, byId, counted, typed } from "./dom.js";
import { matcher, overlaps } from "./filter.js";
import { showList } from "./list.js";
import { homes, joinParts, withSilent } from "./parts.js";
import { table } from "./table.js";
import { view } from "./viewer.js";

/**
 * @import {Answers, Retained, Target} from "./api.js"
 * @typedef {Retained & {parts: Retained[]}} Rule
 */

const STARTS = "beginning, last, an ID, a time or 10m";

/** @type {Answers["queues"] | null} */
let listed = null;
/** @type {Rule[]} */
let rules = [];

/** @param {Answers["queues"]} latest */
export function showRetained(latest) {
  listed = latest;
  const parts = withSilent(latest.retained ?? [], rules, latest);
  rules = joinParts(parts, (part) => part.name, {
    sum: ["messages", "lastValues", "bytes"],
    max: ["readers"],
  });
  draw();
}

/** Whether any topic of a pattern retains messages. @param {string} pattern */
export const isRetained = (pattern) => rules.some((rule) => overlaps(pattern, rule.name));

function draw() {
  if (!listed) return;
  byId("retained").hidden = byId("retained-link").hidden = rules.length === 0;
  const matches = matcher(typed("rule-filter"));
  const matching = rules.filter((rule) => matches(rule.name));
  const rows = table(
    matching,
    (rule) => rule.name,
    [
      ["Topics", "name", (rule) => rule.name],
      ["Home", "home", homes],
      ["Keeps", "", limits],
      ["Oldest", "", oldest],
      ["Messages", "number", (rule) => rule.messages],
      ["Last values", "number", (rule) => rule.lastValues],
      ["Bytes", "number", (rule) => rule.bytes],
      ["Readers", "number", (rule) => rule.readers],
      ["Actions", "actions", actions],
    ],
    { kind: "cards", kindOf: (rule) => (rule.isSilent ? "silent" : null) },
  );
  const { unreachable, lost } = listed;
  showList("rule", { unreachable, lost }, { all: rules.length, matching: matching.length }, rows);
}

/** @param {Rule} rule */
function limits({ maxAge, maxBytes, keepLast }) {
  const size = maxBytes !== null && counted(maxBytes, "byte");
  return [maxAge, size, keepLast && "last values"].filter(Boolean).join(", ");
}

/** @param {Rule} rule */
function oldest({ parts }) {
  return parts.flatMap((part) => part.oldest ?? []).sort()[0] ?? null;
}

/** @param {Rule} rule */
function actions({ name }) {
  return [
    button("Browse", `Browse what ${name} retains`, () => read(name, "beginning")),
    button("Last values", `Last values of ${name}`, () => read(name, "last")),
  ];
}

/** @param {string} pattern @param {string} from */
function read(pattern, from) {
  view({
    title: "Retained messages",
    destination: "",
    inputs: [
      field("Topics", { name: "name", value: pattern, required: "" }).label,
      field("From", { name: "from", value: from, placeholder: STARTS, required: "" }).label,
      selectorField(),
    ],
    read: (query, cursor, signal) => call("read", { ...query, cursor }, signal),
    isSearch: () => true,
  });
}

/** @param {Target} target @param {string} name */
export function rewind(target, name) {
  const effect =
    "It gets the retained messages from that point on again, and keeps what it has. Its consumers lose what they hold.";
  askWhereTo(["Rewind", "Rewinding"], name, { effect, placeholder: STARTS }, async (to) => {
    const { rewound, partial } = await call("rewind", { ...target, to });
    const gap = partial ? " Earlier ones are no longer retained." : "";
    return `Gave ${counted(rewound, "message")} back to ${name}.${gap}`;
  });
}

byId("rule-filter").addEventListener("input", draw);
