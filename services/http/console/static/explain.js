// Asks the rules what they would decide, and shows each rule tried.

import { post } from "./api.js";
import { $, badge, h, quiet } from "./dom.js";
import { parseJson } from "./form.js";

const form = $("#explain form");

function question() {
  const filled = [...new FormData(form)].filter(([, value]) => value.trim());
  const { kind, claims = "{}", more = "{}", username, clientid, ...action } = Object.fromEntries(filled);
  const fields = kind === "http"
    ? { claims: parseJson(claims, "The claims") }
    : { ...parseJson(more, "The other fields"), username, clientid };
  return { kind, fields, action };
}

const table = (rows) =>
  h("table", {}, h("tbody", {}, rows.map(([label, state, ...detail]) =>
    h("tr", {}, h("td", { class: "tight" }, label), h("td", { class: "tight" }, badge(state)),
      h("td", { class: "rest" }, detail)))));

function report({ allowed, verdict, files, checks }) {
  const word = (passed, yes) => (passed === null ? "undecided" : passed ? yes : "denied");
  return [
    h("p", { class: `banner ${allowed === null ? "warn" : allowed ? "good" : "bad"}` }, verdict),
    h("h3", {}, "Checks"),
    table(checks.map(({ check, passed, detail }) => [check, word(passed, "ok"), detail])),
    files.map(({ key, file, outcome, rules }) => [
      h("h3", {}, key, " ", quiet(file.split("/").at(-1))),
      table(rules.map(({ index, result, condition, detail }) =>
        [`rule ${index}`, result, h("code", {}, condition), h("p", { class: "remark" }, detail)])),
      h("p", { class: "quiet" }, outcome),
    ]),
  ];
}

function showFieldsOfKind() {
  for (const fields of form.querySelectorAll("fieldset")) {
    fields.hidden = fields.disabled = !fields.dataset.kinds.split(" ").includes(form.kind.value);
  }
}

form.kind.onchange = showFieldsOfKind;
showFieldsOfKind();

form.onsubmit = async (event) => {
  event.preventDefault();
  try {
    $("#verdict").replaceChildren(h("div", {}, report(await post("explain", question()))));
  } catch (error) {
    $("#verdict").replaceChildren(h("p", { class: "banner bad" }, error.message));
  }
};
