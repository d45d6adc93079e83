// A small line plot.

import { figure, h, show } from "./dom.js";
import { WINDOW, points } from "./traffic.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [150, 48, 8, 8, 22];
const SHORTEST_SPAN = 30;

function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value) * power;
}

// Each line is a key of the points, a label and a colour's class. A null value leaves a gap.
export function plot(parent, title, lines) {
  const width = Math.max(parent.clientWidth - 36, 200);
  const last = points.at(-1);
  const filled = last ? last.time - points[0].time : 0;
  const span = Math.min(WINDOW, Math.ceil(filled / SHORTEST_SPAN) * SHORTEST_SPAN || SHORTEST_SPAN);
  const top = ceiling(Math.max(0, ...lines.flatMap(([key]) => points.map((point) => point[key]))));
  const x = (ago) => (width - RIGHT - (ago / span) * (width - LEFT - RIGHT)).toFixed(1);
  const y = (value) => (HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM)).toFixed(1);
  const trace = (key) => points.map((point, index) => {
    if (point[key] == null) return "";
    const place = `${x(last.time - point.time)} ${y(point[key])}`;
    return points[index - 1]?.[key] == null ? `M${place}h0` : `L${place}`;
  }).join("");

  show(parent,
    h("figcaption", { class: "bar" }, h("h2", {}, title),
      lines.map(([key, label, colour]) => h("span", { class: `key ${colour}` },
        `${label} `, h("b", {}, last?.[key] == null ? "–" : figure(last[key]))))),
    h("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `${title}, last ${span} s` },
      [0, top / 2, top].map((value) => [
        h("path", { class: "grid", d: `M${LEFT} ${y(value)}H${width - RIGHT}` }),
        h("text", { x: LEFT - 8, y: y(value), dy: 4, "text-anchor": "end" }, figure(value)),
      ]),
      [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([ago, anchor]) =>
        h("text", { x: x(ago), y: HEIGHT - 3, "text-anchor": anchor }, ago ? `${ago} s ago` : "now")),
      lines.map(([key, , colour]) => h("path", { class: `line ${colour}`, d: trace(key) }))),
  );
}
