// One batch: its progress, what can be done with it, and its results.

import { detailPanel } from "./detail.js";
import { h, update } from "./dom.js";
import { replaceDraft } from "./draft.js";
import { count, joined, moment } from "./format.js";
import { batchBadge, empty, notice, progress } from "./parts.js";
import { poll } from "./polling.js";
import { FILTERS, moveWithArrows, resultsTable } from "./results.js";
import { call, download } from "./server.js";

export function showBatch(main, signal, id, query) {
  const path = `batches/${id}`;
  const view = {
    only: Object.hasOwn(FILTERS, query.get("only")) ? query.get("only") : "all",
    page: Math.max(0, Number.parseInt(query.get("page"), 10) || 0),
    cell: null, // the position and column of the one that Tab comes to
    open: null, // and of the one in the panel
  };
  const head = h("div.stack");
  const outcome = h("div", { role: "alert" });
  const results = h("section.stack", { "aria-label": "Results" });
  const panel = detailPanel(path, closePanel);
  let table;
  let isActing = false;

  main.append(head, outcome, h("div.split", results, panel.element));
  const look = poll(signal, () => `${path}?only=${view.only}&page=${view.page}`, show, showMissing);
  results.addEventListener("keydown", moveWithArrows);
  results.addEventListener("focusin", ({ target }) => {
    if (!target.dataset.cell) return;
    view.cell = target.dataset.cell;
    showResults();
  });
  addEventListener("keydown", (event) => event.key === "Escape" && view.open && closePanel(), { signal });

  function show(answer) {
    ({ table } = answer);
    if (table.is_current) view.page = table.page;
    document.title = `${answer.batch.title} · haloq`;
    update(head, header(answer.batch, actions(answer.batch)));
    showResults();
    return !table.is_current;
  }

  function showMissing(reason) {
    const back = h("a", { href: "#/" }, "Back to the overview");
    main.replaceChildren(notice(reason), empty("This batch is not here", back));
  }

  function showResults() {
    update(results, resultsTable(table, view, go, openPanel));
  }

  async function go(only, page) {
    Object.assign(view, { only, page });
    history.replaceState(null, "", `#/${path}?only=${only}&page=${page}`);
    await look();
    results.querySelector(".scroller")?.scrollTo({ top: 0 });
  }

  async function openPanel(cell) {
    view.open = view.cell = cell;
    showResults();
    await panel.show(table, ...cell.split(" ").map(Number));
    if (view.open === cell)
      results.querySelector("[aria-expanded=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function closePanel() {
    results.querySelector("[aria-expanded=true]")?.focus();
    view.open = null;
    panel.hide();
    showResults();
  }

  function action(tag, label, doing, run) {
    async function onclick() {
      if (isActing) return;
      isActing = true;
      update(outcome, h("p.muted", doing));
      update(
        outcome,
        await run().then(
          () => null,
          (error) => notice(error.message, "bad"),
        ),
      );
      isActing = false;
      if (!signal.aborted) look();
    }
    return h(tag, { "data-key": label, onclick }, label);
  }

  async function open(started) {
    const { id: next } = await started;
    if (next !== id) location.hash = `#/batches/${next}`;
  }

  function actions(batch) {
    const job = () => call("GET", `${path}/job`);
    const runAll = async () => open(call("POST", "batches", { ...(await job()), is_sample: false }));
    const edit = async () => {
      replaceDraft(await job());
      location.hash = "#/ask";
    };
    const lengthen = async () => {
      const limit = prompt("Run the cut-off answers again, with how many tokens at most?", "4096");
      if (limit) await open(call("POST", `${path}/retry?${new URLSearchParams({ max_tokens: limit })}`));
    };
    const remove = async () => {
      if (!confirm("Delete this batch with its results and files? This cannot be undone.")) return;
      await call("DELETE", path);
      location.hash = "#/";
    };
    const name = batch.title.split(/[\\/]/).at(-1).slice(0, 80);
    const save = (form) => () => download(`${path}/results.${form}`, `${name} answers.${form}`);
    const canRunAll = batch.is_sample && batch.has_job;
    const { succeeded, failed, cut_off } = batch.counts;
    return [
      canRunAll && action("button.primary", "Run all", "Starting…", runAll),
      succeeded + failed > 0 && [
        action(
          batch.finished && !canRunAll ? "button.primary" : "button",
          "Download workbook",
          "Writing the workbook…",
          save("xlsx"),
        ),
        action("button", "CSV", "Writing the file…", save("csv")),
      ],
      batch.has_job && action("button", "Edit questions", "", edit),
      batch.can_retry && action("button", "Retry", "Queueing…", () => open(call("POST", `${path}/retry`))),
      batch.finished && cut_off > 0 && action("button", "Retry with longer answers", "Queueing…", lengthen),
      batch.finished
        ? action("button.quiet", "Delete", "", remove)
        : action("button", "Cancel", "Cancelling…", () => call("POST", `${path}/cancel`)),
    ];
  }
}

function header(batch, actions) {
  const tokens = batch.counts.prompt_tokens + batch.counts.completion_tokens;
  const source = batch.source !== batch.title && batch.source;
  const details = joined(
    batch.is_sample && "A sample",
    moment(batch.created_at),
    source,
    tokens && count(tokens, "token"),
    batch.id,
  );
  return [
    h(
      "div.heading",
      h("div", h("div.title", h("h1", batch.title), batchBadge(batch)), h("p.muted", details)),
      h("div.actions", actions),
    ),
    progress(batch),
    [...batch.notes, ...batch.warnings].map((note) => notice(note)),
  ];
}
