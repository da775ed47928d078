// The dialog that shows messages a page at a time: those of a queue, or those that topics retain.

import { reason } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, byId, digits, h, remark, show, warning } from "./dom.js";
import { placeNotices } from "./notices.js";
import { table } from "./table.js";
import { trace } from "./trace.js";

/**
 * @import {Fields, Message, MessagePage} from "./api.js"
 * @import {Child} from "./dom.js"
 * @typedef {{cursor: string | null, before: number}} Place Where a page begins, after how many messages.
 * @typedef {Record<string, string>} Query What the inputs held when they were last sent, by name.
 *
 * @typedef {object} Source
 * @property {string} title
 * @property {string} destination It is left out of a message's properties.
 * @property {Element[]} inputs
 * @property {(query: Query, cursor: string | null, signal: AbortSignal) => Promise<MessagePage>} read
 * @property {(query: Query) => boolean} isSearch Whether the next page may turn out empty.
 * @property {(message: Message, reload: () => void) => Child[]} [actionsOnOne]
 * @property {(query: Query, reload: () => void) => Child[]} [actionsOnAll]
 */

/** @type {Place} */
const FIRST = { cursor: null, before: 0 };

/** @param {Source} source */
export function view(source) {
  const form = h("form", { class: "inputs" }, ...source.inputs, h("button", {}, "Show"));
  const [list, footer] = [h("div", { class: "scroll" }), h("div", { class: "choices" })];
  const dialog = openDialog(source.title, form, list, footer);
  dialog.classList.add("wide");
  placeNotices(dialog);
  dialog.addEventListener("close", () => placeNotices(document.body));

  /** The places of the pages, up to the one that is shown. */
  let places = [FIRST];
  /** @type {Query} */
  let query = {};
  /** Ends a read that is no longer wanted, since a browser has few connections for the page. */
  let reading = new AbortController();
  dialog.addEventListener("close", () => reading.abort());
  const reload = () => dialog.open && turnTo(places);

  /** @param {Place[]} wanted */
  async function turnTo(wanted) {
    reading.abort();
    reading = new AbortController();
    const [{ signal }, { cursor, before }] = [reading, wanted.at(-1) ?? FIRST];
    if (wanted !== places) list.scrollTop = 0;
    places = wanted;
    showFooter("Reading…", null);
    try {
      const page = await source.read(query, cursor, signal);
      if (signal.aborted) return;
      showMessages(page);
      const next = { cursor: page.next, before: before + page.messages.length };
      showFooter(extent(page, before, source.isSearch(query)), page.next ? next : null);
    } catch (error) {
      if (signal.aborted) return;
      show(list, warning(`They cannot be read: ${reason(error)}.`));
      showFooter("", null);
    }
  }

  /** @param {MessagePage} page */
  function showMessages({ messages, gap }) {
    const rows = () => [...list.querySelectorAll("tbody tr")];
    const focused = rows().findIndex((row) => row.contains(document.activeElement));
    const rest = messages.length > 0 && messageTable(messages, source.destination, actions);
    show(list, h("div", {}, !!gap && warning(`There is a gap: ${gap}.`)), rest);
    if (focused >= 0 && !list.contains(document.activeElement)) {
      // Its message has gone, so the one in its place gets the focus.
      const heir = (rows()[focused] ?? rows().at(-1) ?? form).querySelector("button");
      heir?.focus();
    }
  }

  /** @param {string} status @param {Place | null} next */
  function showFooter(status, next) {
    /** @param {string} text @param {Place[] | null} wanted */
    const turner = (text, wanted) => {
      const element = button(text, `${text} page`, () => wanted && turnTo(wanted));
      // One that is disabled outright would lose the focus.
      element.ariaDisabled = String(!wanted);
      return element;
    };
    show(
      footer,
      h("p", { role: "status" }, status),
      h("div", { class: "group" }, ...(source.actionsOnAll?.(query, reload) ?? [])),
      turner("Previous", places.length > 1 ? places.slice(0, -1) : null),
      turner("Next", next && [...places, next]),
      button("Close", "Close", () => dialog.close()),
    );
  }

  /** @param {Message} message */
  function actions(message) {
    const follow = button("Trace", `Trace ${message.id}`, () => {
      dialog.close();
      byId("trace-id").focus();
      trace(message.id);
    });
    return [follow, ...(source.actionsOnOne?.(message, reload) ?? [])];
  }

  function start() {
    const inputs = [...form.querySelectorAll("input")];
    query = Object.fromEntries(inputs.map((input) => [input.name, input.value.trim()]));
    turnTo([FIRST]);
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    start();
  });
  start();
}

/**
 * Says which messages a page has, and whether they are all.
 * @param {MessagePage} page @param {number} before @param {boolean} isSearch
 */
function extent({ messages, next }, before, isSearch) {
  if (messages.length === 0) {
    if (next) return "None so far. The next page looks further.";
    return before > 0 ? "There are no more." : isSearch ? "None is found." : "It is empty.";
  }
  const range = `Messages ${digits(before + 1)} to ${digits(before + messages.length)}`;
  return `${range}. ${next ? `More ${isSearch ? "may " : ""}follow.` : "There are no more."}`;
}

/**
 * @param {Message[]} messages
 * @param {string} destination
 * @param {(message: Message) => Child[]} actions
 */
function messageTable(messages, destination, actions) {
  /** @param {Fields[number]} property */
  const isNews = ([key, value]) => key !== "destination" || value !== destination;
  return table(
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
    { kind: "cards messages" },
  );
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
