// What `doctor` finds. Each cause has one line, so that many of one kind hide no other.

import { button, byId, digits, h, remark, show, withCode } from "./dom.js";

/** @import {Answers, Finding} from "./api.js" */

/** @type {Answers["doctor"]} */
let found = { findings: [] };
/** @type {Set<string>} The causes whose findings are all shown. */
const opened = new Set();

/** @param {Answers["doctor"]} latest */
export function showFindings(latest) {
  found = latest;
  /** @type {Map<string, Finding[]>} */
  const causes = new Map();
  for (const it of found.findings) causes.set(it.cause, [...(causes.get(it.cause) ?? []), it]);
  show(
    byId("findings"),
    ...[...causes].map(([cause, findings]) => group(cause, findings)),
    !!found.omitted && remark(`${digits(found.omitted)} more of these kinds are not listed.`),
  );
}

/** @param {string} cause @param {Finding[]} findings */
function group(cause, findings) {
  const [first, ...others] = findings.map(({ problem, fix }) =>
    h("p", {}, h("strong", {}, `${problem}.`), ...withCode(` Fix: ${fix}. `)),
  );
  const isOpen = opened.has(cause) && others.length > 0;
  if (others.length > 0) {
    const text = `${isOpen ? "Hide" : "Show"} ${others.length} more like it`;
    const toggle = button(text, text, () => {
      if (!opened.delete(cause)) opened.add(cause);
      showFindings(found);
    });
    first?.append(toggle);
  }
  const rest = isOpen && h("div", { class: "scroll" }, ...others);
  return h("div", { "data-key": cause }, first ?? null, rest);
}
