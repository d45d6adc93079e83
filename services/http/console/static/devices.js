// The devices. The connector searches and pages, so the page only ever holds one page of them.

import { gateway, latest } from "./api.js";
import { $, age, badge, count, emptyRow, figure, h, quiet, show } from "./dom.js";

const search = $("#devices input");
const fetchPage = latest("devices");
let [offset, pageSize] = [0, 0];

function row({ id, server_name, state, problem, description, meta, announced, tools }) {
  const facts = Object.entries(meta).map(([key, value]) =>
    `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`).join(", ");
  const href = `#tools?${new URLSearchParams({ search: server_name, target: id })}`;
  return h("tr", { "data-key": `${id}/${server_name}` },
    h("td", { class: "name" }, id),
    h("td", {}, server_name),
    h("td", {}, badge(state), problem && h("p", { class: "remark bad" }, problem)),
    h("td", { title: description }, h("div", { class: "clip" }, description)),
    h("td", { title: facts }, h("div", { class: "clip quiet" }, facts)),
    h("td", { class: "tight" }, quiet(announced ? `${age(gateway.time - announced)} ago` : "")),
    h("td", { class: "tight" },
      tools.length ? h("a", { href }, count(tools.length, "tool")) : quiet("none known")));
}

export async function refresh() {
  const found = await fetchPage({ search: search.value, offset });
  if (!found) return;
  const { total, devices, page } = found;
  if (offset && offset >= total) return turn(0);
  pageSize = page;
  const end = offset + devices.length;
  show($("#device-range"), total ? `${figure(offset + 1)}–${figure(end)} of ${figure(total)}` : "");
  // Not `disabled`, which would take the keyboard's focus away.
  $("#previous").ariaDisabled = offset === 0;
  $("#next").ariaDisabled = end >= total;
  show($("#devices tbody"), total ? devices.map(row)
    : emptyRow(search.value ? "No device matches." : "No device has announced itself."));
}

function turn(to) {
  offset = Math.max(0, to);
  document.dispatchEvent(new Event("stale"));
}

search.oninput = () => turn(0);
$("#previous").onclick = () => turn(offset - pageSize);
$("#next").onclick = ({ target }) => target.ariaDisabled === "true" || turn(offset + pageSize);
