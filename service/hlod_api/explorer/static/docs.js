// The API's reference, drawn from its OpenAPI document.

import { element, table } from "./dom.js";

const joined = (parts) => parts.flatMap((part) => [" | ", part]).slice(1).flat();
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

function typeOf(schema) {
  const name = schema.$ref?.split("/").at(-1);
  const choices = schema.anyOf ?? schema.oneOf;
  if (name) return [element("a", { href: `#${name}` }, name)];
  if (choices) return joined(choices.map(typeOf));
  if (schema.enum || schema.const) return joined((schema.enum ?? [schema.const]).map((each) => JSON.stringify(each)));
  return schema.items ? ["[", ...typeOf(schema.items), "]"] : [schema.type ?? "any"];
}

/** Makes a table of fields, where a row is [name, schema]. */
function fields(heading, rows) {
  const columns = [
    [heading, ([name]) => name],
    ["Type", ([, schema]) => typeOf(schema)],
    ["Default", ([, schema]) => JSON.stringify(schema.default ?? undefined)],
    ["Meaning", ([, schema]) => prose(schema.description)],
  ];
  return rows.length ? [element("div.content", {}, table(columns, rows))] : [];
}

function card(id, description, ...content) {
  const header = element("header", {}, element("h2", {}, id));
  return element("section.card", { id }, header, description ? element("p", {}, prose(description)) : [], ...content);
}

function forms(label, content = {}) {
  const each = Object.entries(content).map(([type, { schema }]) => (schema?.$ref ? typeOf(schema) : type));
  return each.length ? [element("p", {}, element("span.faint", {}, `${label} `), joined(each))] : [];
}

function route(path, method, { description, parameters = [], requestBody, responses }) {
  const query = parameters.filter((each) => each.in === "query").map(({ name, schema }) => [name, schema]);
  const properties = requestBody?.content["application/json"].schema.properties ?? {};
  const onlyInBody = Object.entries(properties).filter(([name]) => !parameters.some((each) => each.name === name));
  return card(
    `${method.toUpperCase()} ${path}`,
    description,
    forms("Takes", requestBody?.content),
    fields("In JSON", onlyInBody),
    fields(requestBody ? "In JSON or the query" : "In the query", query),
    forms("Gives", { ...responses[200]?.content, ...responses.default.content }),
  );
}

document.documentElement.dataset.theme = localStorage.getItem("hlod-theme") ?? "";
const { info, paths, components } = await (await fetch("openapi.json")).json();
const routes = Object.entries(paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => route(path, method, operation)),
);
const objects = Object.entries(components.schemas).map(([name, { description, properties }]) =>
  card(name, description, fields("Field", Object.entries(properties))),
);
document.querySelector("main").append(card(`hlod ${info.version}`, info.summary), ...routes, ...objects);
