// Dialogs, and the question before each action.

import { reason } from "./api.js";
import { button, h, remark, show, warning } from "./dom.js";
import { report } from "./notices.js";

/** @import {Child} from "./dom.js" */

/**
 * Shows a dialog over any other, until Escape or `close()` removes it.
 * @param {string} title
 * @param {Child[]} content
 */
export function openDialog(title, ...content) {
  const dialog = /** @type {HTMLDialogElement} */ (
    h("dialog", { "aria-label": title }, h("h2", {}, title), ...content)
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * A box for text, in its label.
 * @param {string} text
 * @param {Record<string, string>} attributes
 */
export function field(text, attributes) {
  const input = h("input", { spellcheck: "false", autocomplete: "off", ...attributes });
  return { label: h("label", {}, text, input), input: /** @type {HTMLInputElement} */ (input) };
}

/**
 * Shows a question. The focus starts on a field, or on Cancel.
 * @param {string} verb @param {string} object @param {Child[]} content
 */
function openQuestion(verb, object, content) {
  const cancel = button("Cancel", "Cancel", () => dialog.close());
  const choices = h("div", { class: "choices" }, cancel, h("button", { value: verb }, verb));
  const form = h("form", { method: "dialog" }, h("div", {}, ...content), choices);
  (form.querySelector("input") ?? cancel).toggleAttribute("autofocus");
  const dialog = openDialog(`${verb} ${object}?`, form);
  return dialog;
}

/**
 * Asks, and on a yes runs the action and reports on it.
 * @param {[verb: string, doing: string]} words Such as "Purge" and "Purging".
 * @param {string} object
 * @param {Child | Child[]} consequence
 * @param {() => Promise<string>} action Says what it has done.
 */
export async function confirmed([verb, doing], object, consequence, action) {
  const dialog = openQuestion(verb, object, [consequence].flat());
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  if (dialog.returnValue === verb) await report(`${doing} ${object}`, action);
}

/**
 * Asks where to, and stays open until the action has worked, so that a mistake can be corrected.
 * @param {[verb: string, doing: string]} words
 * @param {string} object
 * @param {{effect: string, placeholder: string}} question
 * @param {(to: string) => Promise<string>} action Says what it has done.
 */
export function askWhereTo([verb, doing], object, { effect, placeholder }, action) {
  const { label, input } = field("To", { placeholder, required: "" });
  const status = h("div", { role: "status" });
  const dialog = openQuestion(verb, object, [h("p", {}, effect), label, status]);
  /** @type {Promise<string> | null} */
  let running = null;
  // If it closes while the action runs, the notices take over.
  dialog.addEventListener("close", () => {
    const outcome = running;
    if (outcome) report(`${doing} ${object}`, () => outcome);
  });
  dialog.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    show(status, remark(`${doing}…`));
    running = action(input.value.trim());
    try {
      await running;
      dialog.close();
    } catch (error) {
      if (!dialog.open) return;
      running = null;
      show(status, warning(`${doing} ${object} failed: ${reason(error)}.`));
      input.focus();
    }
  });
}
