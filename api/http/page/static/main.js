// Shows the view that the address names, or asks for the key.

import { showAsk } from "./ask.js";
import { showBatch } from "./batch.js";
import { h } from "./dom.js";
import { showOverview } from "./overview.js";
import { notice } from "./parts.js";
import { call, setKey } from "./server.js";

const main = document.querySelector("main");
let leaving = new AbortController();

function clear() {
  leaving.abort();
  leaving = new AbortController();
  main.replaceChildren();
  document.title = "haloq";
}

function route() {
  clear();
  const [path, query] = location.hash.split("?");
  const batchId = /^#\/batches\/(\w+)$/.exec(path)?.[1];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === (path || "#/") ? "page" : null;
  }
  if (batchId) showBatch(main, leaving.signal, batchId, new URLSearchParams(query));
  else if (path === "#/ask") showAsk(main, leaving.signal);
  else showOverview(main, leaving.signal);
}

function askForKey() {
  clear();
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const refusal = h("div", { role: "alert" });

  async function unlock(event) {
    event.preventDefault();
    setKey(input.value.trim());
    await call("GET", "setup").then(route, (error) => {
      refusal.replaceChildren(notice(error.status === 401 ? "that is not the key" : error.message, "bad"));
    });
  }

  main.append(
    h(
      "form.card.stack.narrow",
      { onsubmit: unlock },
      h("h1", "This server has a key"),
      h("p.muted", "It is the one that ", h("code", "HALOQ_API_KEY"), " sets. It stays in this tab."),
      h("label", "Key", input),
      refusal,
      h("button.primary", "Open"),
    ),
  );
  input.focus();
}

addEventListener("locked", askForKey);
addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
// A file that misses its target must not take the page's place.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
route();
