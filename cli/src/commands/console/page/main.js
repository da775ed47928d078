// Starts the page.

import { interruptCharts } from "./chart.js";
import { showClients } from "./clients.js";
import { byId } from "./dom.js";
import { showFindings } from "./findings.js";
import { follow } from "./follow.js";
import { showQueues } from "./queues.js";
import { showRetained } from "./retained.js";
import { showStats } from "./stats.js";
import { doubtTopology, showTopology } from "./tree.js";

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

new ResizeObserver(() => {
  document.documentElement.style.setProperty("--header-height", `${byId("header").offsetHeight}px`);
}).observe(byId("header"));

/** @param {import("./api.js").Answers["queues"]} listed */
function showStored(listed) {
  // First, since a subscription can be wound back only if its topics retain something.
  showRetained(listed);
  showQueues(listed);
}

follow("topology", 1000, "network", showTopology, doubtTopology);
follow("stats", 1000, "counters", showStats);
follow("queues", 1000, "stored", showStored, interruptCharts);
follow("clients", 2000, "clients", showClients);
follow("doctor", 5000, "findings", showFindings);
