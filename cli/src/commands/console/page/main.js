// Keeps each part of the page current.

import { call, reason } from "./api.js";
import { showClients } from "./clients.js";
import { byId, h, lacks, show } from "./dom.js";
import { showQueues } from "./queues.js";
import { showStats } from "./stats.js";
import { showTopology } from "./tree.js";

/** @import {Answers} from "./api.js" */

/** @type {Map<string, string>} Why a call last failed, while it does. */
const failures = new Map();

/**
 * Each call has its own turn, so that a slow one holds up no other.
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {number} pauseMs
 * @param {(answer: Answers[Name], askedAt: number) => void} take
 */
async function follow(name, pauseMs, take) {
  const askedAt = performance.now();
  try {
    take(await call(name), askedAt);
    failures.delete(name);
  } catch (error) {
    failures.set(name, reason(error));
  }
  const [why] = failures.values();
  show(byId("trouble"), !!why && `What is shown is not current: ${why}.`);
  setTimeout(() => follow(name, pauseMs, take), pauseMs);
}

/** @param {Answers["doctor"]} answer */
function showFindings(answer) {
  const lines = answer.findings.map(({ problem, fix }) =>
    h("p", {}, h("strong", {}, `${problem}.`), ` Fix: ${fix}.`),
  );
  show(byId("findings"), ...lines, ...lacks(answer));
}

/** @param {string | null} theme Without one, the system's is used. */
function setTheme(theme) {
  if (!theme) return;
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
}

setTheme(localStorage.getItem("theme"));
byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
});

follow("topology", 1000, showTopology);
follow("stats", 1000, showStats);
follow("queues", 1000, showQueues);
follow("clients", 2000, showClients);
follow("doctor", 5000, showFindings);
