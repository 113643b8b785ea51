// Keeps a view current while it is on the screen, and says when it cannot.

import { h, update } from "./dom.js";
import { sentence } from "./format.js";
import { call } from "./server.js";

const PAUSE_MS = 1500;
const PATIENCE_MS = 45_000;

/** `show` returns true to be called again at once. The function that is returned looks now. */
export function poll(signal, path, show, showMissing) {
  let timer;
  let latest = 0;

  async function look() {
    clearTimeout(timer);
    const turn = ++latest;
    const outcome = await call("GET", path(), undefined, AbortSignal.timeout(PATIENCE_MS)).catch(
      (error) => error,
    );
    if (signal.aborted || turn !== latest) return;
    if (outcome.status === 401) return void dispatchEvent(new Event("locked"));
    const isMissing = outcome.status === 404 && showMissing;
    showOutage(outcome instanceof Error && !isMissing && outcome.message);
    if (isMissing) return showMissing(outcome.message);
    const isBehind = !(outcome instanceof Error) && show(outcome);
    if (!document.hidden) timer = setTimeout(look, isBehind ? 50 : PAUSE_MS);
  }

  signal.addEventListener("abort", () => {
    clearTimeout(timer);
    showOutage(false);
  });
  document.addEventListener("visibilitychange", look, { signal });
  look();
  return look;
}

function showOutage(reason) {
  const words = reason && h("p", `${sentence(reason)} What you see may be out of date. Trying again…`);
  update(document.getElementById("outage"), words);
}
