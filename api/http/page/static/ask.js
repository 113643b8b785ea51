// The form that makes a batch of files and questions.

import { h, update } from "./dom.js";
import { draft } from "./draft.js";
import { filesEditor, uploadsDone } from "./files.js";
import { choiceInput, numberInput, switchInput, textInput } from "./inputs.js";
import { notice } from "./parts.js";
import { poll } from "./polling.js";
import { questionsEditor } from "./questions.js";
import { call } from "./server.js";

const PDF_PAGES = { text: "Text", images: "Images", both: "Text and images" };

export function showAsk(main, signal) {
  document.title = "Ask · haloq";
  const noWorker = h("div");
  const show = (setup) => {
    if (!main.firstChild) main.append(h("h1", "Ask about files"), noWorker, form(setup, signal));
    update(noWorker, !setup.models.length && notice("no worker is running. What you send waits for one"));
  };
  poll(signal, () => "setup", show);
}

function form(setup, signal) {
  const help = h("p.muted");
  const refusal = h("div", { role: "alert" });
  const sample = h("button.primary", "Try a sample");
  const all = h("button", "Run all");
  const forTable = [
    textInput("Sheet", draft, "sheet", { maxlength: 100, placeholder: "The first with a table" }),
    numberInput("Header row", draft, "header_row", { min: 0, placeholder: "Found by itself. 0 is none" }),
  ];
  const forDocuments = choiceInput("Send a PDF’s pages as", draft, "pdf", PDF_PAGES);

  function fitToFiles() {
    const isTable =
      draft.files.length === 1 && setup.table_suffixes.some((end) => draft.files[0].id.endsWith(end));
    for (const option of forTable) option.hidden = !isTable;
    forDocuments.hidden = isTable;
    const subject = isTable ? "row, and {column} stands for its cell" : "file";
    help.textContent = `A question is asked about each ${subject}. Give it fields to get a column for each.`;
  }

  async function submit(event) {
    event.preventDefault();
    if (event.target.ariaBusy) return;
    event.target.ariaBusy = "true";
    update(refusal, h("p.muted", "Starting…"));
    try {
      if (!(await uploadsDone())) throw new Error("some files were not added. Look above, and start again");
      if (!draft.files.length) throw new Error("add a file first");
      if (!draft.questions.length) throw new Error("add a question first");
      const { id } = await call("POST", "batches", { ...draft, is_sample: event.submitter !== all });
      location.hash = `#/batches/${id}`;
    } catch (error) {
      update(refusal, notice(error.message, "bad"));
    }
    event.target.ariaBusy = null;
  }

  const options = h("details", h("summary", "Options"), optionsEditor(setup, forDocuments, forTable));
  options.addEventListener("invalid", () => options.setAttribute("open", ""), true);
  const aboutSample = `A sample is the first ${setup.sample_rows}, and the full run reuses its answers.`;
  return h(
    "form.sections",
    { onsubmit: submit },
    h("section.stack", h("h2", "Files"), filesEditor(setup, signal, fitToFiles)),
    h("section.stack", h("div", h("h2", "Questions"), help), questionsEditor()),
    h("section.stack", switchInput("Give each answer a quote and a confidence", draft, "evidence"), options),
    h("section.stack", refusal, h("div.actions", sample, all, h("span.muted", aboutSample))),
  );
}

function optionsEditor(setup, ...others) {
  const names = [draft.model, ...setup.models].filter(Boolean);
  const models = { "": "Any", ...Object.fromEntries(names.map((name) => [name, name])) };
  return h(
    "div.options",
    textInput("Label", draft, "label", { maxlength: 200, placeholder: "The first file’s name" }),
    choiceInput("Model", draft, "model", models),
    numberInput("Longest answer, in tokens", draft, "max_tokens", { min: 1, max: 1_000_000, required: true }),
    others,
  );
}
