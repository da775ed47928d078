// Dialogs, and the question before each action.

import { button, h } from "./dom.js";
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
 * Asks, and on a yes runs the action and reports on it. The focus starts on a field, or on Cancel.
 * @param {[verb: string, doing: string]} words Such as "Purge" and "Purging".
 * @param {string} object
 * @param {Child | Child[]} consequence
 * @param {() => Promise<string>} action Says what it has done.
 */
export async function confirmed([verb, doing], object, consequence, action) {
  const cancel = button("Cancel", "Cancel", () => dialog.close());
  const choices = h("div", { class: "choices" }, cancel, h("button", { value: verb }, verb));
  const form = h("form", { method: "dialog" }, h("div", {}, ...[consequence].flat()), choices);
  (form.querySelector("input") ?? cancel).toggleAttribute("autofocus");
  const dialog = openDialog(`${verb} ${object}?`, form);
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  if (dialog.returnValue === verb) await report(`${doing} ${object}`, action);
}
