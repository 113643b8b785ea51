// Pieces that several views share.

import { h } from "./dom.js";
import { count, duration, joined, rate, sentence } from "./format.js";

const TONES = {
  good: ["completed", "ok", "idle"],
  busy: ["running", "working", "loading", "reading"],
  warn: ["flagged", "cut off", "paused", "expired"],
  bad: ["failed", "error"],
};

export function badge(word) {
  return h(
    "span.badge",
    { "data-tone": Object.keys(TONES).find((tone) => TONES[tone].includes(word)) },
    word,
  );
}

export function notice(message, tone = "warn") {
  return h("p.notice", { "data-tone": tone }, sentence(message));
}

export function empty(title, ...help) {
  return h("div.empty", h("p.lead", title), h("p.muted", help));
}

export function batchBadge(batch) {
  if (batch.status === "validating") return badge("reading");
  return badge(batch.status === "in_progress" ? (batch.running ? "running" : "waiting") : batch.status);
}

export function progress(batch) {
  const { succeeded, failed, flagged, cut_off } = batch.counts;
  const { prefill, requests_per_second, seconds_left } = batch;
  const words = joined(
    `${count(succeeded + failed)} of ${count(batch.total, "request")}`,
    failed && `${count(failed)} failed`,
    flagged && `${count(flagged)} flagged`,
    cut_off && `${count(cut_off)} cut off`,
    prefill && `${count(prefill.tokens_done)} of ${count(prefill.tokens)} prompt tokens read`,
    batch.running && requests_per_second && `${rate(requests_per_second * 60)} a minute`,
    seconds_left && `${duration(seconds_left)} left`,
  );
  const bar = h("progress", {
    "aria-label": "Requests done",
    max: batch.total || 1,
    value: succeeded + failed,
  });
  return h("div.progress", batch.status !== "completed" && bar, h("p.muted", words));
}
