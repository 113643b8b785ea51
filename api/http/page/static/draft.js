// The job that is being written. It outlasts a reload of its tab.

export function newField() {
  return { name: "", kind: "text", description: "", choices: [] };
}

export function newQuestion(number) {
  return { name: number === 1 ? "answer" : `answer${number}`, prompt: "", fields: [] };
}

function blank() {
  const options = {
    label: "",
    model: "",
    evidence: true,
    max_tokens: 1024,
    pdf: "text",
    sheet: "",
    header_row: null,
  };
  return { files: [], questions: [newQuestion(1)], ...options };
}

export const draft = { ...blank(), ...JSON.parse(sessionStorage.getItem("draft")) };

export function replaceDraft(job) {
  Object.assign(draft, blank(), job);
}

for (const kind of ["pagehide", "visibilitychange"]) {
  addEventListener(kind, () => sessionStorage.setItem("draft", JSON.stringify(draft)));
}
