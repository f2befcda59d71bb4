/** @file Entry point of the HTTP reference page, which is rendered from the OpenAPI schema. */
import { createElement, getElementById, setChildren } from "./dom.js";

/** Return the display name of the type that the JSON `schema` describes. */
function formatTypeName(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(formatTypeName).join(" or ");
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.items) return `list of ${formatTypeName(schema.items)}`;
  if (schema.additionalProperties?.$ref) return `map of ${formatTypeName(schema.additionalProperties)}`;
  return schema.format === "binary" ? "file" : schema.type;
}

/** Render `fields`, an array of `[name, schema]` pairs, as a list. */
function renderFieldList(fields) {
  return createElement(
    "ul",
    {},
    fields.map(([name, schema]) =>
      createElement(
        "li",
        {},
        createElement("code", {}, name),
        " ",
        createElement("span", { className: "soft" }, formatTypeName(schema)),
        " ",
        schema.description,
      ),
    ),
  );
}

/** Render the parameters, request body and responses of `operation`. `schemas` resolves the body's `$ref`. */
function renderOperationCard(method, path, operation, schemas) {
  const parameters = (operation.parameters ?? []).map((parameter) => [
    `${parameter.name} (${parameter.in})`,
    parameter.schema,
  ]);
  const responses = Object.entries(operation.responses).map(([status, response]) => [
    status,
    response.content?.["application/json"]?.schema ?? {
      type: Object.keys(response.content ?? {})[0] ?? "no body",
    },
  ]);
  return createElement(
    "details",
    { className: "card" },
    createElement(
      "summary",
      {},
      createElement("code", {}, `${method.toUpperCase()} ${path}`),
      " ",
      operation.description,
    ),
    parameters.length > 0 && [createElement("h3", {}, "Parameters"), renderFieldList(parameters)],
    Object.entries(operation.requestBody?.content ?? {}).map(([mediaType, body]) => [
      createElement("h3", {}, `Body: ${mediaType}`),
      renderFieldList(Object.entries(schemas[formatTypeName(body.schema)]?.properties ?? {})),
    ]),
    createElement("h3", {}, "Answers"),
    renderFieldList(responses),
  );
}

fetch("openapi.json")
  .then((response) => response.json())
  .then(({ paths, components }) => {
    setChildren(
      getElementById("view"),
      Object.entries(paths).map(([path, methods]) =>
        Object.entries(methods).map(([method, operation]) =>
          renderOperationCard(method, path, operation, components.schemas),
        ),
      ),
      createElement("h2", {}, "Objects"),
      Object.entries(components.schemas).map(([name, schema]) =>
        createElement(
          "details",
          { className: "card" },
          createElement("summary", {}, createElement("code", {}, name)),
          renderFieldList(Object.entries(schema.properties)),
        ),
      ),
    );
  });
