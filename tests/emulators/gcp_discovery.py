"""Routes and checks requests by the discovery documents that ship in google-api-python-client."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from urllib.parse import unquote

DOCUMENTS = Path(importlib.util.find_spec("googleapiclient").origin).parent / "discovery_cache" / "documents"
TYPES = {"string": str, "boolean": bool, "integer": int, "number": (int, float), "array": list, "object": dict}


class Refusal(Exception):
    """An error as Google's APIs word it."""

    def __init__(self, status, reason, message):
        super().__init__(message)
        self.status = status
        self.body = {"error": {"code": status, "message": message, "errors": [{"reason": reason, "message": message}]}}


class Violation(Refusal):
    """The request does not fit the published API."""

    def __init__(self, message):
        super().__init__(400, "invalid", message)


def not_found(what):
    return Refusal(404, "notFound", f"The resource '{what}' was not found")


def exists(what):
    return Refusal(409, "alreadyExists", f"The resource '{what}' already exists")


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from _methods(child)


class Api:
    def __init__(self, name):
        version = "v1beta1" if name == "serviceusage" else "v1"
        self.document = json.loads((DOCUMENTS / f"{name}.{version}.json").read_text())
        self.routes = []
        for method in _methods(self.document):
            paths = ["/" + self.document["servicePath"] + method.get("flatPath", method["path"])]
            if "mediaUpload" in method:
                paths.append(method["mediaUpload"]["protocols"]["simple"]["path"])
            if method.get("useMediaDownloadService"):
                paths.append("/download" + paths[0])
            self.routes += [(path.split("/"), method) for path in paths]
        # A literal segment wins over a placeholder, and so does one that ends in a verb, as in `{name}:getIamPolicy`.
        self.routes.sort(key=lambda route: sum(part.startswith("{") + part.endswith("}") for part in route[0]))

    def route(self, verb, path):
        """The method, and the values in its path."""
        parts = path.split("/")
        for template, method in self.routes:
            if method["httpMethod"] == verb and len(template) == len(parts):
                values = _match(template, parts)
                if values is not None:
                    return method, values
        raise Violation(f"{self.document['name']} has no method {verb} {path}")

    def check(self, method, values, query, body):
        known = {**self.document["parameters"], **method.get("parameters", {})}
        for name in query.keys() - known.keys():
            raise Violation(f"{method['id']} has no parameter {name}")
        for name, value in values.items():
            self._check_text(value, known.get(name, {}), name)
        if body is not None and "request" in method:
            self._check(body, method["request"], method["id"], method["id"])

    def _check(self, value, schema, where, method):
        schema = self.document["schemas"].get(schema.get("$ref"), schema)
        kind = schema["type"]
        if value is None or kind == "any":
            return
        if schema.get("format") in ("int64", "uint64") and isinstance(value, int):
            return  # written as text, and read in either form
        if not isinstance(value, TYPES[kind]):
            raise Violation(f"{where} must be of type {kind}, not {value!r}")
        if kind == "string":
            self._check_text(value, schema, where)
        elif kind == "array":
            for item in value:
                self._check(item, schema["items"], f"{where}[]", method)
        elif kind == "object":
            fields = schema.get("properties", {})
            for name, item in value.items():
                field = fields.get(name) or schema.get("additionalProperties")
                if field is None:
                    raise Violation(f"{where} has no field {name}")
                self._check(item, field, f"{where}.{name}", method)
            # The provider itself leaves out the bindings of a policy that has none.
            if where == method and not method.endswith("setIamPolicy"):
                for name in fields.keys() - value.keys():
                    if method in fields[name].get("annotations", {}).get("required", []):
                        raise Violation(f"{where} needs the field {name}")

    @staticmethod
    def _check_text(value, schema, where):
        if value and "enum" in schema and value not in schema["enum"]:
            raise Violation(f"{where} must be one of {schema['enum']}, not {value!r}")
        if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
            raise Violation(f"{where} must match {schema['pattern']}, and {value!r} does not")


def _match(template, parts):
    values = {}
    for wanted, part in zip(template, parts, strict=True):
        if wanted.startswith("{"):
            name, _, action = wanted[1:].partition("}")
            if not part.endswith(action):
                return None
            values[name] = unquote(part.removesuffix(action))
        elif wanted != part:
            return None
    return values


api = functools.cache(Api)
