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

/** Makes a table of fields, where a row is {name, schema, required}. */
function fields(heading, rows) {
  const fallback = ({ schema, required }) =>
    required ? element("span.faint", {}, "required") : JSON.stringify(schema.default ?? undefined);
  const columns = [
    [heading, ({ name }) => name],
    ["Type", ({ schema }) => typeOf(schema)],
    ["Default", fallback],
    ["Meaning", ({ schema, description }) => prose(description || schema.description)],
  ];
  return rows.length ? [element("div.content", {}, table(columns, rows))] : [];
}

const propertiesOf = ({ properties = {}, required = [] } = {}) =>
  Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));

const commands = (text) => element("pre", { tabIndex: 0 }, text);

function card(id, description, ...content) {
  const header = element("header", {}, element("h2", {}, id));
  return element("section.card", { id }, header, description ? element("p", {}, prose(description)) : [], ...content);
}

function forms(label, content = {}) {
  const each = Object.entries(content).map(([type, { schema }]) => (schema?.$ref ? typeOf(schema) : type));
  return each.length ? [element("p", {}, element("span.faint", {}, `${label} `), joined(each))] : [];
}

function route({ id, description, parameters = [], requestBody, responses, "x-codeSamples": samples = [] }) {
  const inJson = propertiesOf(requestBody?.content["application/json"]?.schema);
  const given = (place) => parameters.filter((each) => each.in === place);
  const query = given("query").map((each) => ({ ...each, ...inJson.find(({ name }) => name === each.name) }));
  const onlyInBody = inJson.filter(({ name }) => !query.some((each) => each.name === name));
  const answers = Object.entries(responses).flatMap(([status, { content = { "": {} } }]) =>
    forms(status === "default" ? "Fails with" : `Gives ${status}`, content),
  );
  return card(
    id,
    description,
    samples.map(({ source }) => commands(source)),
    forms("Takes", requestBody?.content),
    fields("In the path", given("path")),
    fields("In JSON", onlyInBody),
    fields(inJson.length ? "In JSON or the query" : "In the query", query),
    answers,
  );
}

/** Lists the cards under their headings. */
function contents(groups) {
  const link = ({ id }) => element("a", { href: `#${id}` }, id);
  const lists = [...groups].flatMap(([heading, items]) => [element("h3", {}, heading), ...items.map(link)]);
  document.querySelector("nav").replaceChildren(...lists);
}

document.documentElement.dataset.theme = localStorage.getItem("hlod-theme") ?? "";
const { info, paths, components } = await (await fetch("openapi.json")).json();
const routes = Object.entries(paths)
  .flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ id: `${method.toUpperCase()} ${path}`, ...operation })),
  )
  .sort((a, b) => a["x-order"] - b["x-order"]);
const objects = Object.entries(components.schemas)
  .sort(([a], [b]) => a.localeCompare(b))
  .map(([name, schema]) => card(name, schema.description, fields("Field", propertiesOf(schema))));
const advice =
  "The examples work in the order of this page, after these commands. They need `curl` and `jq`. " +
  "Where the service has keys, add `-H 'Authorization: Bearer KEY'`.";
const setup = `HLOD=${new URL(".", location).href.slice(0, -1)}\n${info["x-setup"]}`;
const start = card(`hlod ${info.version}`, info.summary, element("p", {}, prose(advice)), commands(setup));
document.querySelector("main").append(start, ...routes.map(route), ...objects);
contents([...Map.groupBy(routes, ({ tags }) => tags[0]), ["objects", objects]]);
if (location.hash) location.replace(location.hash); // the card was not there when the browser looked for it
