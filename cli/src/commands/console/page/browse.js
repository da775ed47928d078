// The dialog that shows stored messages, a page at a time.

import { call, reason } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, byId, digits, h, remark, show, warning } from "./dom.js";
import { placeNotices } from "./notices.js";
import { table } from "./table.js";
import { trace } from "./trace.js";

/**
 * @import {Answers, Fields, Message, Target} from "./api.js"
 * @typedef {{cursor: string | null, before: number}} Page Where it begins, after how many messages.
 */

/** @type {Page} */
const FIRST = { cursor: null, before: 0 };

/** @param {Target} target @param {string} name */
export function browse(target, name) {
  const input = /** @type {HTMLInputElement} */ (
    h("input", { "aria-label": "Selector", placeholder: "Selector, such as region = 'eu'" })
  );
  const form = h("form", { class: "selector" }, input, h("button", {}, "Select"));
  const [list, footer] = [h("div", { class: "scroll" }), h("div", { class: "choices" })];
  const dialog = openDialog(`Messages in ${name}`, form, list, footer);
  dialog.classList.add("wide");
  placeNotices(dialog);
  dialog.addEventListener("close", () => placeNotices(document.body));

  /** The pages up to the one that is shown. */
  let pages = [FIRST];
  let selector = "";
  /** Counts the questions, so that a late answer does not replace a newer one. */
  let asked = 0;

  /** @param {Page[]} wanted */
  async function turnTo(wanted) {
    const [turn, { cursor, before }] = [++asked, wanted.at(-1) ?? FIRST];
    pages = wanted;
    showFooter("Reading…", null);
    try {
      const page = await call("browse", { ...target, selector, cursor });
      if (turn !== asked) return;
      show(list, page.messages.length > 0 && rows(page.messages));
      list.scrollTop = 0;
      const next = { cursor: page.next, before: before + page.messages.length };
      showFooter(extent(page, before, selector), page.next ? next : null);
    } catch (error) {
      if (turn !== asked) return;
      show(list, warning(`They cannot be read: ${reason(error)}.`));
      showFooter("", null);
    }
  }

  /** @param {string} status @param {Page | null} next */
  function showFooter(status, next) {
    /** @param {string} text @param {Page[] | null} wanted */
    const turner = (text, wanted) => {
      const element = button(text, `${text} page`, () => wanted && turnTo(wanted));
      // One that is disabled outright would lose the focus.
      element.ariaDisabled = String(!wanted);
      return element;
    };
    show(
      footer,
      h("p", { role: "status" }, status),
      turner("Previous", pages.length > 1 ? pages.slice(0, -1) : null),
      turner("Next", next && [...pages, next]),
      button("Close", "Close", () => dialog.close()),
    );
  }

  /** @param {Message} message */
  const actions = ({ id }) =>
    button("Trace", `Trace ${id}`, () => {
      dialog.close();
      byId("trace-id").focus();
      trace(id);
    });

  /** The title has a queue's own name already. @param {Fields[number]} property */
  const isNews = ([key, value]) => key !== "destination" || value !== target.name;

  /** @param {Message[]} messages */
  const rows = (messages) =>
    table(
      messages,
      (message) => message.id,
      [
        ["ID", "", (message) => message.id],
        ["Properties", "name", (message) => fields(message.properties.filter(isNews))],
        ["Headers", "name", (message) => fields(message.headers)],
        ["Body", "name", body],
        ["Bytes", "number", (message) => message.bodyBytes],
        ["Actions", "actions", actions],
      ],
      { kind: "cards" },
    );

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    selector = input.value.trim();
    turnTo([FIRST]);
  });
  turnTo([FIRST]);
}

/**
 * Says which messages a page has, and whether they are all.
 * @param {Answers["browse"]} page @param {number} before @param {string} selector
 */
function extent({ messages, next }, before, selector) {
  if (messages.length === 0) {
    if (next) return "None so far. The next page looks further.";
    return before > 0 ? "There are no more." : selector ? "None matches." : "It is empty.";
  }
  const range = `Messages ${digits(before + 1)} to ${digits(before + messages.length)}`;
  return `${range}. ${next ? `More ${selector ? "may " : ""}follow.` : "There are no more."}`;
}

/** @param {Fields} pairs */
function fields(pairs) {
  const lines = pairs.map(([name, value]) =>
    h("div", {}, h("dt", {}, `${name}: `), h("dd", {}, value)),
  );
  return lines.length > 0 && h("dl", { class: "fields" }, ...lines);
}

/** @param {Message} message */
function body({ body, isBase64, isCut }) {
  const notes = [
    isBase64 && "It is not text, so this is base64.",
    isCut && "This is only its start.",
  ];
  return [body, (isBase64 || isCut) && remark(notes.filter(Boolean).join(" "))];
}
