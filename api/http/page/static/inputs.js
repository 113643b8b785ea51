// Labelled controls, each bound to one attribute of an object.

import { h } from "./dom.js";

function bound(label, control, target, name, parse = (text) => text, shown = target[name]) {
  control.value = shown ?? "";
  control.addEventListener("input", () => {
    target[name] = parse(control.value);
  });
  return h("label", label, control);
}

export function textInput(label, target, name, attributes = {}) {
  return bound(label, h(attributes.rows ? "textarea" : "input", attributes), target, name);
}

export function numberInput(label, target, name, attributes) {
  const parse = (text) => (text === "" ? null : Number(text));
  return bound(label, h("input", { type: "number", ...attributes }), target, name, parse);
}

export function listInput(label, target, name, attributes) {
  const parse = (text) => text.split(",").flatMap((item) => item.trim() || []);
  return bound(label, h("input", attributes), target, name, parse, target[name].join(", "));
}

/** `choices` has a text for each value. */
export function choiceInput(label, target, name, choices) {
  const options = Object.entries(choices).map(([value, text]) => h("option", { value }, text));
  return bound(label, h("select", options), target, name);
}

export function switchInput(label, target, name) {
  const onchange = (event) => {
    target[name] = event.target.checked;
  };
  return h("label.switch", h("input", { type: "checkbox", checked: target[name], onchange }), label);
}
