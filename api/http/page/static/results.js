// One page of a batch's results. A row's cells are its key, status, fields, inputs and notes.

import { h } from "./dom.js";
import { count } from "./format.js";
import { badge, empty } from "./parts.js";

export const FILTERS = {
  all: "All",
  failed: "Failed",
  flagged: "Flagged",
  least_confident: "Least confident",
};

export const FIRST_FIELD = 2;

const IF_NONE = {
  all: ["No results yet", "They appear here as the workers finish them."],
  failed: ["Nothing has failed", "A row is listed here if it could not be read or answered."],
  flagged: ["Nothing is flagged", "A row is listed here if an answer was cut off, or should be looked at."],
  least_confident: ["No answer has a confidence", "Ask with quotes, or with --evidence, to get one."],
};
const LOW_CONFIDENCE = 0.5;
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export function resultsTable(table, view, go, open) {
  const filter = ([name, label]) => {
    const figure = name !== "least_confident" && h("span.muted", ` ${count(table.counts[name])}`);
    return h(
      "button",
      { "aria-pressed": String(name === view.only), onclick: () => go(name, 0) },
      label,
      figure,
    );
  };
  const filters = h(
    "div.filters",
    { role: "group", "aria-label": "Rows to show" },
    Object.entries(FILTERS).map(filter),
  );
  return [
    h("div.heading", filters, pager(table, view, go)),
    table.rows.length
      ? h("div.card.scroller", grid(table, view, open))
      : table.is_current && empty(...IF_NONE[view.only]),
    !table.is_current && h("p.muted", "Still looking through the results…"),
    table.hidden_columns > 0 &&
      h("p.muted", `The workbook has ${count(table.hidden_columns, "more column")}.`),
  ];
}

export function moveWithArrows(event) {
  const cell = event.target.closest("td, th");
  if (!cell || !STEPS[event.key] || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [down, right] = STEPS[event.key];
  const row = cell.closest("table").rows[cell.parentElement.rowIndex + down];
  row?.cells[cell.cellIndex + right]?.querySelector("button")?.focus();
}

export function confidenceText(confidence) {
  return (Math.floor(confidence * 100 + 1e-9) / 100).toFixed(2);
}

function pager({ counts, page, page_rows }, view, go) {
  const total = counts[view.only];
  const lastPage = Math.ceil(total / page_rows) - 1;
  const step = (sign, label, to) => {
    const isPossible = to >= 0 && to <= lastPage && to !== page;
    const state = { "aria-label": label, "aria-disabled": String(!isPossible) };
    return h("button", { ...state, onclick: () => isPossible && go(view.only, to) }, sign);
  };
  const range = `${count(page * page_rows + 1)}–${count(Math.min(total, (page + 1) * page_rows))} of ${count(total)}`;
  return (
    lastPage > 0 &&
    h(
      "div.pager",
      h("span.muted", range),
      step("«", "First page", 0),
      step("‹", "Previous page", page - 1),
      step("›", "Next page", page + 1),
      step("»", "Last page", lastPage),
    )
  );
}

function grid(table, view, open) {
  const hasCurrent = table.rows.some((row) => view.cell?.startsWith(`${row.position} `));
  const current = hasCurrent ? view.cell : `${table.rows[0].position} 0`;
  const isNumber = (column) => ["number", "integer"].includes(table.fields[column].kind);

  function rowOf(row) {
    const button = (column, ...content) => {
      const cell = `${row.position} ${column}`;
      const state = { tabindex: cell === current ? 0 : -1, "aria-expanded": String(cell === view.open) };
      return h("button.cell", { ...state, "data-cell": cell, onclick: () => open(cell) }, content);
    };
    const field = ({ text, confidence, is_flagged }, at) => {
      const state = { "data-low": confidence < LOW_CONFIDENCE, title: "Confidence" };
      const value = text ? h("span.value", { dir: "auto" }, text) : h("span.value.muted", "–");
      const flag = is_flagged && h("span.flag", { role: "img", "aria-label": "flagged" }, "⚑");
      const figure = confidence != null && h("small", state, confidenceText(confidence));
      return h(
        "td",
        { "data-number": isNumber(at), "data-flagged": is_flagged },
        button(FIRST_FIELD + at, value, flag, figure),
      );
    };
    const input = (text, at) =>
      h("td.muted", button(FIRST_FIELD + row.fields.length + at, h("span.value", text || "–")));
    const last = FIRST_FIELD + row.fields.length + row.inputs.length;
    return h(
      "tr",
      { "data-key": row.position },
      h("th", { scope: "row" }, button(0, h("span.value", row.key || "–"))),
      h("td", button(1, badge(row.status))),
      row.fields.map(field),
      row.inputs.map(input),
      h("td.notes", button(last, row.note ? h("span.muted", row.note) : h("span.unseen", "none"))),
    );
  }

  const heading = (name, isRight) => h("th", { scope: "col", "data-number": isRight }, name);
  const fields = table.fields.map(({ name }, at) => heading(name, isNumber(at)));
  const headings = [
    heading(table.key),
    heading("status"),
    fields,
    table.inputs.map((name) => heading(name)),
    heading("notes"),
  ];
  return h("table", h("thead", h("tr", headings)), h("tbody", table.rows.map(rowOf)));
}
