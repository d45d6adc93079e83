// The latest calls and denials.

import { get } from "./api.js";
import { $, badge, emptyRow, figure, h, quiet, show } from "./dom.js";

const search = $("#calls [type=search]");
let calls = [];

const row = (call) =>
  h("tr", { "data-key": call.request_id },
    h("td", { class: "tight quiet" }, new Date(call.time * 1000).toLocaleTimeString()),
    h("td", {}, call.who || "anonymous", " ", quiet(call.address)),
    h("td", {}, quiet(call.server), " ", call.name || call.method),
    h("td", { class: "name" }, call.device),
    h("td", {}, badge(call.outcome), call.reason && h("p", { class: "remark" }, call.reason)),
    h("td", { class: "number" }, call.ms ? figure(call.ms) : ""),
    h("td", { class: "tight quiet code", title: call.process }, call.request_id));

function draw() {
  const words = search.value.toLowerCase().split(" ");
  const wanted = calls.filter((call) => {
    const text = Object.values(call).join(" ").toLowerCase();
    const hidden = $("#only-failed").checked && call.outcome === "ok";
    return !hidden && words.every((word) => text.includes(word));
  });
  show($("#calls tbody"), wanted.length ? wanted.map(row)
    : emptyRow(calls.length ? "No recent call matches." : "No call has been made yet."));
}

export async function refresh() {
  if (!$("#paused").checked) calls = await get("calls");
  draw();
}

search.oninput = $("#only-failed").oninput = draw;
