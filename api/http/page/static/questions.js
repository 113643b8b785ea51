// The editor of questions and their fields.

import { h } from "./dom.js";
import { draft, newField, newQuestion } from "./draft.js";
import { choiceInput, listInput, textInput } from "./inputs.js";

const KINDS = {
  text: "Text",
  number: "Number",
  integer: "Whole number",
  boolean: "Yes or no",
  date: "Date",
  choice: "One of a list",
};

export function questionsEditor() {
  const next = () => {
    const taken = new Set(draft.questions.map((question) => question.name));
    let number = 1;
    while (taken.has(newQuestion(number).name)) number++;
    return newQuestion(number);
  };
  return listEditor(draft.questions, "question", next, questionEditor);
}

function listEditor(items, noun, makeItem, editorOf) {
  const list = h("div.stack");
  const add = h("button.add", { type: "button" }, `Add a ${noun}`);

  function append(item) {
    const remove = h("button.quiet", { type: "button", "aria-label": `Remove this ${noun}` }, "Remove");
    const editor = editorOf(item, remove);
    remove.onclick = () => {
      items.splice(items.indexOf(item), 1);
      editor.remove();
      add.focus();
    };
    list.append(editor);
    return editor;
  }

  add.onclick = () => {
    items.push(makeItem());
    append(items.at(-1)).querySelector("textarea, input").focus();
  };
  items.forEach(append);
  return h("div.stack", list, add);
}

function questionEditor(question, remove) {
  const example = "Read the invoice, and fill in its facts.";
  return h(
    "fieldset.card.stack",
    { "aria-label": "A question" },
    h(
      "div.question",
      textInput("Question", question, "prompt", {
        rows: 2,
        required: true,
        maxlength: 20_000,
        placeholder: example,
      }),
      textInput("Name", question, "name", { required: true, maxlength: 100 }),
      remove,
    ),
    listEditor(question.fields, "field", newField, fieldEditor),
  );
}

function fieldEditor(field, remove) {
  const choices = listInput("Choices", field, "choices", {
    required: true,
    placeholder: "paid, open, overdue",
  });
  const showChoices = () => {
    choices.hidden = choices.control.disabled = field.kind !== "choice";
  };
  showChoices();
  return h(
    "fieldset.field",
    { "aria-label": "A field", onchange: showChoices },
    textInput("Field", field, "name", { required: true, maxlength: 100, placeholder: "total" }),
    choiceInput("Type", field, "kind", KINDS),
    choices,
    textInput("Hint", field, "description", { maxlength: 1000, placeholder: "Optional: what it means" }),
    remove,
  );
}
