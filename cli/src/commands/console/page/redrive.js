// A redrive of every dead-letter queue that a pattern matches, each for what the question has named.

import { call, reason } from "./api.js";
import { stays } from "./browse.js";
import { confirmed, field } from "./dialog.js";
import { counted, digits, h, lacks, remark, show } from "./dom.js";
import { overlaps } from "./filter.js";
import { table } from "./table.js";

/** @import {Kept, Lacks, Queue} from "./api.js" */

/** The outcome gives this many causes at most. */
const MAX_TOLD = 5;

/** @param {Queue[]} queues @param {Lacks} listing */
export function redriveByPattern(queues, listing) {
  const { label, input } = field("Pattern", { value: "queue:>", required: "" });
  const chosen = () =>
    queues.filter(
      (it) =>
        it.durable === null &&
        it.takesDeadLetters !== false &&
        it.depth > 0 &&
        overlaps(input.value.trim(), it.name),
    );
  const preview = h("div", { class: "scroll" });
  const draw = () => show(preview, ...describe(chosen()), ...lacks(listing));
  input.addEventListener("input", draw);
  draw();
  confirmed(["Redrive", "Redriving"], "dead-letter queues", [label, preview], () =>
    redriveEach(chosen()),
  );
}

/** @param {Queue[]} queues */
function describe(queues) {
  if (queues.length === 0) return [remark("No dead-letter queue that it matches has messages.")];
  const total = queues.reduce((sum, queue) => sum + queue.depth, 0);
  return [
    h("p", {}, `This sends up to ${counted(total, "dead letter")} back from these queues.`),
    table(queues, (queue) => queue.name, [
      ["Name", "name", (queue) => queue.name],
      ["Depth", "number", (queue) => queue.depth],
    ]),
  ];
}

/** One queue's failure does not stop the others. @param {Queue[]} queues */
async function redriveEach(queues) {
  let [redriven, sources] = [0, 0];
  /** @type {Map<string, Kept>} By cause. */
  const kept = new Map();
  const failures = [];
  for (const { name, depth } of queues) {
    try {
      const done = await call("redrive", { name, most: depth });
      redriven += done.redriven;
      sources += done.redriven > 0 ? 1 : 0;
      for (const { count, message } of done.kept ?? []) {
        kept.set(message, { count: count + (kept.get(message)?.count ?? 0), message });
      }
    } catch (error) {
      failures.push(`${name}: ${reason(error)}`);
    }
  }
  const causes = [...kept.values()];
  const others = causes.splice(MAX_TOLD).reduce((sum, it) => sum + it.count, 0);
  if (others > 0) causes.push({ count: others, message: "other causes" });
  const sent = `Sent ${counted(redriven, "dead letter")} back from ${counted(sources, "queue")}`;
  if (failures.length === 0) return `${sent}.${stays({ kept: causes }, "dead letter")}`;
  const untold = failures.splice(MAX_TOLD).length;
  if (untold > 0) failures.push(`and ${digits(untold)} more`);
  throw new Error(`${failures.join("; ")}. ${sent}`);
}
