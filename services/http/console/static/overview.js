// The figures at a glance, and the supervision tree.

import { gateway, post } from "./api.js";
import { $, age, agreed, badge, count, figure, h, quiet, show } from "./dom.js";
import { plot } from "./plot.js";
import { record } from "./traffic.js";

const tile = (label, value, note, bad) =>
  h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value),
    h("dd", { class: bad ? "note bad" : "note" }, note));

function tiles() {
  const { processes } = gateway;
  const unwell = processes.filter((process) => process.state !== "running").length;
  const { devices, unreachable = 0 } = processes.find(({ name }) => name === "connector") ?? {};
  const servers = processes.flatMap((process) => process.servers ?? []);
  const failing = servers.filter((server) => server.problem).length;
  const tools = servers.reduce((sum, server) => sum + server.tools, 0);
  const samples = Object.values(gateway.counters).flat();
  const total = (wanted, test = () => true) => samples
    .filter(([name, , labels]) => name === wanted && test(labels))
    .reduce((sum, [, value]) => sum + value, 0);
  const denied = total("calls_total", ({ outcome }) => outcome === "denied");
  return [
    tile("Processes", `${processes.length - unwell} of ${processes.length}`,
      unwell ? `${unwell} not well` : "all running", unwell),
    tile("Devices online", devices == null ? "–" : figure(devices - unreachable),
      `${figure(unreachable)} unreachable`, unreachable),
    tile("Hosted servers", figure(servers.length),
      failing ? `${failing} failing` : count(tools, "tool"), failing),
    tile("Calls since start", figure(total("calls_total")),
      `${figure(total("calls_in_flight"))} in flight, ${figure(denied)} denied`),
  ];
}

async function restart(name) {
  const effect = name === "gate" || name === "broker"
    ? "The devices and MQTT clients behind it will have to connect again."
    : "It finishes its calls first. New calls through it may fail until it is back.";
  if (!(await agreed(`Restart ${name}?`, "Restart", h("p", {}, effect)))) return;
  $("#restarted").textContent = await post("restart", { name }).then(
    () => `${name} was told to restart at ${new Date().toLocaleTimeString()}.`,
    (error) => error.message,
  );
}

const leaf = (name, state, facts) =>
  h("li", {}, h("span", { class: "name" }, name), badge(state),
    quiet(facts.filter(Boolean).join(" · ")));

function branch(process) {
  const { name, state, pid, uptime, restarts, problem } = process;
  const { actors = [], servers = [], stderr = [], warnings = [] } = process;
  const crashed = actors.filter((actor) => actor.last_error);
  return h("li", { "data-key": name },
    h("details", { class: "process" },
      h("summary", {}, h("span", { class: "name" }, name), h("span", {}, badge(state)),
        quiet(pid ? `pid ${pid}` : ""), quiet(uptime == null ? "" : `up ${age(uptime)}`),
        quiet(count(restarts, "restart")), quiet(actors.length ? count(actors.length, "actor") : "")),
      h("ul", {},
        actors.map((actor) => leaf(actor.name, actor.state, [
          actor.restarts && count(actor.restarts, "restart"),
          actor.needs.length && `needs ${actor.needs.join(", ")}`,
        ])),
        servers.map((server) => leaf(server.name, server.state,
          [count(server.tools, "tool"), count(server.instances.length, "instance")])),
        !actors.length && h("li", {}, quiet("It reports no actors.")))),
    h("button", {
      "aria-label": `Restart ${name}`,
      "aria-disabled": String(!pid), // It stays while the process is away, to keep the focus.
      onclick: () => pid && restart(name),
    }, "Restart"),
    problem && h("p", { class: "remark bad" }, problem),
    problem && stderr.length > 0 && h("pre", { class: "remark" }, [...new Set(stderr)].join("\n")),
    crashed.map((actor) => h("p", { class: "remark warn" }, `Last error of ${actor.name}: ${actor.last_error}`)),
    warnings.length > 0 && h("details", { class: "remark warn" },
      h("summary", {}, warnings[0], warnings.length > 1 && ` (and ${warnings.length - 1} more)`),
      warnings.slice(1).map((warning) => h("div", {}, warning))));
}

export function update() {
  record(gateway);
  show($("#tiles"), tiles());
  plot($("#rate-plot"), "Calls a second", [["calls", "all", "first"], ["failed", "not ok", "second"]]);
  plot($("#latency-plot"), "Latency, ms", [["p50", "p50", "first"], ["p99", "p99", "third"]]);
  show($("#tree"), gateway.processes.map(branch));
}
