// The place where files are dropped, and their way to the server.

import { h, update } from "./dom.js";
import { draft } from "./draft.js";
import { count, size } from "./format.js";
import { notice } from "./parts.js";
import { call } from "./server.js";

const MOST_LISTED = 100;
const CLUTTER = /^(\..*|~\$.*|thumbs\.db|desktop\.ini|__MACOSX)$/i;

// Uploads go on while another view is shown.
let uploading = Promise.resolve();
let waiting = 0;
let refusals = [];
let showFiles;

/** Says whether all of those that were under way arrived. */
export async function uploadsDone() {
  const refused = refusals.length;
  for (let awaited; awaited !== uploading; await awaited) awaited = uploading;
  return refusals.length <= refused;
}

export function filesEditor(setup, signal, onChange) {
  const picker = h("input.unseen", { type: "file", multiple: true });
  const zone = h(
    "label.drop",
    picker,
    h("span.lead", "Drop files or a folder here, or ", h("u", "choose files")),
    h(
      "span.muted",
      `Documents, mail and images, or one table of rows. Up to ${size(setup.file_bytes)} each.`,
    ),
  );
  const state = h("div.stack", { "aria-live": "polite" });
  const list = h("ul.files", { "aria-label": "Files" });

  function keep(files) {
    draft.files = files;
    refusals = [];
    showFiles();
    picker.focus();
  }

  showFiles = () => {
    const { files } = draft;
    const bytes = files.reduce((total, file) => total + file.size_bytes, 0);
    const summary = `${count(files.length, "file")}, ${size(bytes)}${waiting ? `. Sending ${count(waiting)} more…` : ""}`;
    const clear = h("button.quiet", { type: "button", onclick: () => keep([]) }, "Remove all");
    update(
      state,
      refusals.slice(0, 5).map((refusal) => notice(refusal, "bad")),
      refusals.length > 5 && notice(`${count(refusals.length - 5)} more were not added`, "bad"),
      files.length + waiting > 0 && h("div.heading", h("p.muted", summary), !waiting && clear),
    );
    const chip = (file) => {
      const onclick = () => keep(draft.files.filter((other) => other !== file));
      const remove = h("button.quiet", { type: "button", "aria-label": `Remove ${file.name}`, onclick }, "×");
      return h("li", { "data-key": file.id }, h("span", file.name), remove);
    };
    const rest = files.length > MOST_LISTED && h("li.muted", `and ${count(files.length - MOST_LISTED)} more`);
    update(list, files.slice(0, MOST_LISTED).map(chip), rest);
    onChange();
  };

  picker.onchange = () => {
    add(
      [...picker.files].map((file) => ({ name: file.name, open: () => file })),
      setup,
    );
    picker.value = "";
  };
  const main = document.querySelector("main");
  main.addEventListener("dragover", () => zone.classList.add("over"), { signal });
  main.addEventListener("dragleave", () => zone.classList.remove("over"), { signal });
  const onDrop = async ({ dataTransfer }) => {
    zone.classList.remove("over");
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    add((await Promise.all(items.map(dropped))).flat(), setup);
  };
  main.addEventListener("drop", onDrop, { signal });
  showFiles();
  return h("div.stack", zone, state, list);
}

function dropped(item) {
  const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
  return entry?.isDirectory ? within(entry) : [{ name: file.name, open: () => file }];
}

async function within(entry) {
  const name = entry.fullPath.slice(1);
  if (entry.isFile)
    return [{ name, open: () => new Promise((resolve, reject) => entry.file(resolve, reject)) }];
  const reader = entry.createReader();
  const children = [];
  try {
    for (let before = -1; before < children.length; ) {
      before = children.length;
      children.push(...(await new Promise((resolve, reject) => reader.readEntries(resolve, reject))));
    }
  } catch (error) {
    return [{ name, open: () => Promise.reject(error) }];
  }
  const wanted = children.filter((child) => !CLUTTER.test(child.name));
  wanted.sort((one, other) => one.name.localeCompare(other.name));
  return (await Promise.all(wanted.map(within))).flat();
}

function add(sources, setup) {
  if (!waiting) refusals = [];
  if (draft.files.length + waiting + sources.length > setup.files) {
    refusals.push(
      `a batch may have ${count(setup.files, "file")}, so these ${count(sources.length)} were not added`,
    );
  } else {
    waiting += sources.length;
    for (const source of sources) uploading = uploading.then(() => upload(source, setup));
  }
  showFiles();
}

async function upload({ name, open }, setup) {
  try {
    const file = await open();
    if (file.size > setup.file_bytes) {
      throw new Error(
        `it has ${size(file.size)}, and the server’s --max-upload is ${size(setup.file_bytes)}`,
      );
    }
    const { id } = await call("POST", `uploads?${new URLSearchParams({ name })}`, file);
    draft.files.push({ id, name, size_bytes: file.size });
  } catch (error) {
    refusals.push(`${name} was not added: ${error.message}`);
  }
  waiting--;
  showFiles();
}
