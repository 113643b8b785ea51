// Workers, batches and schedules.

import { h, update } from "./dom.js";
import { count, joined, moment, rate, size } from "./format.js";
import { badge, batchBadge, empty, notice, progress } from "./parts.js";
import { poll } from "./polling.js";

const MOST_BATCHES = 1000;

export function showOverview(main, signal) {
  let shown = 20;
  const look = poll(signal, () => `overview?count=${shown}`, show);

  function showOlder() {
    shown = Math.min(MOST_BATCHES, shown * 2);
    look();
  }

  function show({ workers, queue, batches, has_older, schedules }) {
    const ask = h("a.button.primary", { href: "#/ask" }, "Ask about files");
    const older = has_older && shown < MOST_BATCHES && h("button", { onclick: showOlder }, "Show older");
    update(
      main,
      h("div.heading", h("h1", "Overview"), ask),
      figures(workers, queue, batches),
      section("Batches", batches.map(batchItem), noBatches(), older),
      section("Workers", workers.map(workerItem), noWorkers()),
      section("Schedules", schedules.map(scheduleItem), noSchedules()),
    );
  }
}

function figures(workers, queue, batches) {
  const sum = (name) => workers.reduce((total, worker) => total + worker[name], 0);
  const left = batches
    .filter((batch) => !batch.finished)
    .reduce((total, { total: all, counts }) => total + all - counts.succeeded - counts.failed, 0);
  const figure = (name, value, unit) => h("div.card", h("dt", name), h("dd", value, h("small", ` ${unit}`)));
  return h(
    "dl.figures",
    figure("Left to do", count(left), left === 1 ? "request" : "requests"),
    figure("Reading", rate(sum("prompt_tokens_per_second")), "tokens/s"),
    figure("Writing", rate(sum("output_tokens_per_second")), "tokens/s"),
    figure("Queue memory", size(queue.used_bytes), queue.limit_bytes ? `of ${size(queue.limit_bytes)}` : ""),
  );
}

function section(title, items, ifNone, more) {
  const content = items.length ? h("ul.card.list", items) : ifNone;
  return h("section.stack", { "aria-label": title }, h("h2", title), content, more);
}

function item(key, name, state, details, side, notes) {
  const about = h("div", h("p.name", name, " ", state), h("p.muted", details));
  return h(
    "li",
    { "data-key": key },
    about,
    side,
    notes.map((note) => note && notice(note)),
  );
}

function batchItem(batch) {
  const link = h("a", { href: `#/batches/${batch.id}` }, batch.title);
  const source = batch.source !== batch.title && batch.source;
  const details = joined(moment(batch.created_at), batch.is_sample && "sample", source);
  return item(batch.id, link, batchBadge(batch), details, progress(batch), batch.notes);
}

function workerItem(worker) {
  const { memory_bytes: all, headroom_bytes: free } = worker;
  const details = joined(
    worker.id,
    worker.backend?.split(" (")[0],
    worker.requests && `${count(worker.requests, "request")} in hand`,
    worker.state === "working" &&
      `reads ${rate(worker.prompt_tokens_per_second)} and writes ${rate(worker.output_tokens_per_second)} tokens/s`,
  );
  const memory = all != null &&
    free != null && [
      h("progress.memory", { "aria-label": "Memory in use", max: all, value: all - free }),
      h("p.muted", `${size(free)} of ${size(all)} memory is free`),
    ];
  const name = worker.model ?? worker.host;
  return item(worker.id, name, badge(worker.state), details, h("div.progress", memory), [
    worker.note,
    worker.problem,
  ]);
}

function scheduleItem({ name, source, times, next_due, is_running, last, notes }) {
  const outcome = last?.batch_id ? h("a", { href: `#/batches/${last.batch_id}` }, last.text) : last?.text;
  const side =
    next_due && h("div", h("p", `Next: ${moment(next_due)}`), h("p.muted", "Last: ", outcome ?? "never"));
  return item(name, name, is_running && badge("running"), joined(times, source), side, notes);
}

function noBatches() {
  const ask = h("a", { href: "#/ask" }, "Drop in some files and ask about them");
  return empty("No batches yet", ask, ", or send a batch with ", h("code", "haloq submit"), ".");
}

function noWorkers() {
  return empty(
    "No worker is running",
    "Batches wait until you start one with ",
    h("code", "haloq worker"),
    ".",
  );
}

function noSchedules() {
  return empty(
    "No schedules",
    h("code", "haloq schedule add"),
    " asks about a folder’s new files every night.",
  );
}
