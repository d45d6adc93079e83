// Builds the page. Text only ever becomes text nodes, and the CSP forbids every HTML sink.

export const $ = (selector) => document.querySelector(selector);

const SVG_TAGS = new Set(["svg", "path", "text", "circle"]);
const present = (nodes) => nodes.flat(Infinity).filter(Boolean);

export function h(tag, { onclick, oninput, onsubmit, ...attributes } = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  Object.assign(node, { onclick, oninput, onsubmit });
  node.append(...present(children));
  return node;
}

// Gives `parent` these children, keeping the nodes it can, and with them focus and selection.
export function show(parent, ...children) {
  const wanted = [...h("div", {}, children).childNodes];
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) {
      old.replaceWith(fresh);
    } else if (old instanceof Text) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      old.onclick = fresh.onclick;
      show(old, [...fresh.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const TONES = {
  good: ["running", "online", "ok", "ready", "match", "allowed"],
  warn: ["starting", "stopping", "restarting", "degraded", "tool_error", "unknown", "undecided"],
  plain: ["no match", "cancelled", "asked", "idle"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "bad";
  return h("span", { class: `badge ${tone}` }, state.replace("_", " "));
}

export const quiet = (...text) => h("span", { class: "quiet" }, text);
export const emptyRow = (text) => h("tr", {}, h("td", { colspan: 7, class: "empty" }, text));
export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

export function figure(number) {
  const digits = number >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return number.toLocaleString("en", digits);
}

export function age(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

// Asks in a dialog, and resolves to whether the operator agreed. Cancel has the focus, so that a
// second press of Enter agrees to nothing.
export function agreed(question, verb, body) {
  const dialog = $("dialog");
  return new Promise((resolve) => {
    const onsubmit = (event) => {
      event.preventDefault();
      dialog.close("yes");
    };
    const cancel = { type: "button", autofocus: true, onclick: () => dialog.close() };
    dialog.replaceChildren(
      h("form", { onsubmit }, h("h2", { id: "question" }, question), body,
        h("div", { class: "actions" },
          h("button", cancel, "Cancel"), h("button", { class: "primary" }, verb))),
    );
    dialog.returnValue = "";
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
    dialog.showModal();
  });
}
