// The panel that shows a cell in full, with its quote in the text around it.

import { h, update } from "./dom.js";
import { joined, sentence } from "./format.js";
import { badge, notice } from "./parts.js";
import { confidenceText, FIRST_FIELD } from "./results.js";
import { call } from "./server.js";

export function detailPanel(batchPath, close) {
  const element = h("aside.card.stack.detail", {
    "aria-label": "Details",
    "aria-live": "polite",
    hidden: true,
  });
  let latest = 0;

  async function show(table, position, column) {
    const turn = ++latest;
    const row = await call("GET", `${batchPath}/rows/${position}`).catch((error) => error);
    if (turn !== latest) return;
    const [title, ...content] =
      row instanceof Error ? ["", notice(row.message, "bad")] : contentOf(table, row, column);
    const subject = row.key && (table.key === "row" ? `row ${row.key}` : row.key);
    const closer = h("button.quiet", { "aria-label": "Close", onclick: close }, "×");
    update(element, h("div.heading", h("div", h("h2", title), h("p.muted", subject)), closer), content);
    element.hidden = false;
    const mark = element.querySelector("mark");
    const room = mark && Math.max(0, mark.parentElement.clientHeight - mark.offsetHeight);
    mark?.parentElement.scrollTo({ top: mark.offsetTop - room / 2 });
  }

  function hide() {
    latest++;
    element.hidden = true;
  }

  return { element, show, hide };
}

function contentOf(table, row, column) {
  const field = row.fields[column - FIRST_FIELD];
  const input = column - FIRST_FIELD - row.fields.length;
  if (field) return [table.fields[column - FIRST_FIELD].name, answer(field, row)];
  if (input in row.inputs) return [table.inputs[input], h("p.text", { dir: "auto" }, row.inputs[input])];
  const notes = row.notes.map((note) => h("p.text", sentence(note)));
  return ["Status", h("p", badge(row.status)), notes.length ? notes : h("p.muted", "This row has no notes.")];
}

function answer(field, row) {
  if (!field.text && !field.has_evidence && row.notes.length) {
    return row.notes.map((note) => notice(note, row.status === "error" ? "bad" : "warn"));
  }
  const meaning = "It ranks answers for review, and is not the chance of being right.";
  return [
    field.text ? h("p.text.answer", { dir: "auto" }, field.text) : h("p.muted", "The model gave no value."),
    field.flags.map((flag) => notice(flag)),
    quote(field),
    field.confidence != null &&
      h("p.muted", h("b", `Confidence ${confidenceText(field.confidence)}. `), meaning),
  ];
}

function quote({ has_evidence, before, quote, after, page, attachment, column, note }) {
  if (!has_evidence) return h("p.muted", "This batch was run without quotes.");
  if (!quote) return h("p.muted", sentence(note ?? "there is no quote: no passage was to the point"));
  const place = joined("From the source", attachment, page && `page ${page}`, column && `column ${column}`);
  return h(
    "figure",
    h("figcaption.muted", place),
    h("blockquote.text", { dir: "auto" }, tight(before), h("mark", quote), tight(after)),
  );
}

function tight(text) {
  return text.replace(/\n\s*\n/g, "\n");
}
