// Questions, and what came of them.

import { reason } from "./api.js";
import { byId, h, show } from "./dom.js";

const NOTICE_MS = 8000;
let noticeTimer = 0;

/** @param {string} text */
export function notify(text) {
  show(byId("notice"), text);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => show(byId("notice")), NOTICE_MS);
}

/**
 * The first choice has the focus, and Escape gives none.
 * @param {string} title
 * @param {import("./dom.js").Child} content
 * @param {string[]} choices
 * @returns {Promise<string>}
 */
export function ask(title, content, choices) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
  const buttons = choices.map((value, place) =>
    h("button", { value, autofocus: place === 0 ? "" : null }, value),
  );
  dialog.replaceChildren(
    h("h2", { id: "dialog-title" }, title),
    h("div", { class: "scroll" }, content),
    h("form", { method: "dialog" }, ...buttons),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true });
  });
}

/**
 * @param {string} verb
 * @param {string} object
 * @param {string} consequence
 * @param {() => Promise<string>} action Says what it has done.
 */
export async function confirmed(verb, object, consequence, action) {
  if ((await ask(`${verb} ${object}?`, consequence, ["Cancel", verb])) === verb) {
    notify(await action().catch((error) => `That failed: ${reason(error)}`));
  }
}
