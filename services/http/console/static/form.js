// A form made from a JSON Schema. It leaves checking to the gateway, and fills nothing in.

import { h, quiet } from "./dom.js";

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const list = (value) => (Array.isArray(value) ? value : []);
const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// JSON.parse would silently round a long integer, such as a serial number.
export function parseJson(text, what) {
  try {
    return JSON.parse(text, (_, value) => {
      if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
      throw new Error("a browser cannot keep so large a number exact");
    });
  } catch (error) {
    throw new Error(`${what}: ${error.message}`);
  }
}

// Looks through a local reference and through "this or null".
function simplify(schema, root) {
  if (!isObject(schema)) return {};
  const others = list(schema.anyOf ?? schema.oneOf).filter((option) => option?.type !== "null");
  const merged = others.length === 1 ? { ...others[0], ...schema } : schema;
  const [, table, name] = String(merged.$ref).split("/");
  const whole = { ...root[table]?.[name], ...merged };
  const types = [whole.type].flat().filter((type) => type !== "null");
  return { ...whole, type: types.length === 1 ? types[0] : undefined };
}

// The control for a property, and how to read it once it is not empty.
function control(name, schema, required) {
  const placeholder = schema.default === undefined ? null : plain(schema.default);
  const choices = schema.type === "boolean" ? [true, false] : list(schema.enum);
  if (choices.length) {
    const options = choices.map((choice, index) => h("option", { value: index }, plain(choice)));
    const none = h("option", { value: "" }, placeholder ? `(default: ${placeholder})` : "");
    return [h("select", { required }, none, options), (index) => choices[index]];
  }
  if (schema.type === "string") return [h("input", { required, placeholder }), (text) => text];
  if (schema.type === "number" || schema.type === "integer") {
    const step = schema.type === "integer" ? 1 : "any";
    const range = { min: schema.minimum, max: schema.maximum };
    const input = h("input", { type: "number", step, required, placeholder, ...range });
    return [input, (text) => parseJson(String(Number(text)), name)];
  }
  const area = h("textarea", { rows: 3, required, placeholder: placeholder ?? "JSON" });
  return [area, (text) => parseJson(text, name)];
}

// `read` gives the values, less those left empty. It throws if one cannot be read.
export function formFor(root) {
  const fields = Object.entries(isObject(root?.properties) ? root.properties : {}).map(([name, own]) => {
    const schema = simplify(own, root);
    const required = list(root.required).includes(name);
    const [input, convert] = control(name, schema, required);
    const hint = [schema.type, !required && "optional"].filter(Boolean).join(", ");
    const node = h("label", {}, h("span", {}, name, " ", quiet(hint)), input,
      typeof schema.description === "string" && quiet(schema.description));
    return { name, input, convert, node };
  });
  const read = () => Object.fromEntries(fields
    .filter(({ input }) => input.value !== "")
    .map(({ name, input, convert }) => [name, convert(input.value)]));
  return { node: h("fieldset", {}, fields.map(({ node }) => node)), read };
}
