"""Completes the OpenAPI document for the routes that read their own bodies, which FastAPI cannot see into."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from hlod_api.bodies import BODY_FIELDS, JSON
from hlod_api.examples import EXAMPLES, PATH_PARAMETERS, SETUP
from hlod_schemas.problems import MEDIA_TYPE, Problem

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"


def documented_request(model: type[BaseModel], *other_types: str) -> Json:
    """Describes a body that is `model` in JSON, or else has one of the other types and its options in the query."""
    schema = model.model_json_schema(ref_template=_REFERENCE)
    content = {media_type: {"schema": {"type": "string"}} for media_type in other_types} | {JSON: {"schema": schema}}
    parameters = [
        {"name": name, "in": "query", "schema": field, "description": field.get("description", "")}
        for name, field in schema["properties"].items()
        if other_types and name not in BODY_FIELDS
    ]
    return {"requestBody": {"content": content}, "parameters": parameters}


def documented_response(*media_types: str) -> dict[int | str, Json]:
    return {200: {"content": {media_type: {} for media_type in media_types}}}


def describe(app: FastAPI) -> Json:
    """Returns FastAPI's document, with the bodies' definitions added and our errors in place of its own."""
    if app.openapi_schema:
        return app.openapi_schema
    document = FastAPI.openapi(app)
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    problem = Problem.model_json_schema(ref_template=_REFERENCE)
    definitions = problem.pop("$defs") | {"Problem": problem}
    error = {
        "description": "A problem",
        "content": {MEDIA_TYPE: {"schema": {"$ref": _REFERENCE.format(model="Problem")}}},
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for body in operation.get("requestBody", {}).get("content", {}).values():
                definitions |= body["schema"].pop("$defs", {})
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = error
            if path.startswith("/v1"):
                operation["security"] = [{"key": []}, {}]
    _add_examples(document)
    components["schemas"] = definitions | components["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    return document


def _add_examples(document: Json) -> None:
    """Gives each route its example, as Redoc and others read one, and its place among the examples."""
    document["info"]["x-setup"], places = SETUP, {route: place for place, route in enumerate(EXAMPLES)}
    for path, operations in document["paths"].items():
        meanings = {part.partition("/")[2]: meaning for part, meaning in PATH_PARAMETERS.items() if part in path}
        for method, operation in operations.items():
            if (route := f"{method.upper()} {path}") in EXAMPLES:
                operation["x-codeSamples"] = [{"lang": "Shell", "source": EXAMPLES[route]}]
                operation["x-order"] = places[route]
            for parameter in operation.get("parameters", []):
                if parameter["in"] == "path" and (meaning := meanings.get(f"{{{parameter['name']}}}")):
                    parameter["description"] = meaning
