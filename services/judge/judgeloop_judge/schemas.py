"""Builds schemas for a model's output, in the part of JSON Schema that every strict mode takes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}


def one_of(values: Iterable[str] | Iterable[int]) -> Schema:
    choices = list(values)
    return {"type": "string" if isinstance(choices[0], str) else "integer", "enum": choices}


def whole_number(lowest: int, highest: int) -> Schema:
    """Describe a number whose bounds are checked here, and never sent. See `as_sent`."""
    return {"type": "integer", "minimum": lowest, "maximum": highest}


def record(fields: Mapping[str, Schema]) -> Schema:
    """Describe an object. A model writes the fields in this order, so a reason belongs before its label."""
    return {
        "type": "object",
        "properties": dict(fields),
        "required": list(fields),
        "additionalProperties": False,
    }


def numbered(**kinds: tuple[int, Schema]) -> Schema:
    """Describe an object with numbered keys: `item=(2, schema)` requires item_1 and item_2.

    Unlike a list, this makes constrained decoding itself rule out a skipped or doubled item.
    """
    fields = {
        f"{kind}_{number}": {"$ref": f"#/$defs/{kind}"}
        for kind, (count, _) in kinds.items()
        for number in range(1, count + 1)
    }
    return record(fields) | {"$defs": {kind: schema for kind, (_, schema) in kinds.items()}}


def resolved(schema: Schema, root: Schema) -> Schema:
    """Return the schema that a `$ref` points to, or else the schema itself."""
    return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def count_fields(schema: Schema, root: Schema | None = None) -> int:
    """Count the texts, labels and numbers that an output holds."""
    root = root or schema
    inner = resolved(schema, root).get("properties", {}).values()
    return sum(count_fields(field, root) for field in inner) or 1


def as_sent(schema: Schema) -> Schema:
    """Return the schema without bounds on its numbers.

    Azure refuses them. And a bound that depends on the response would give each sample its own schema, which
    providers put ahead of the prompt, so that their prompt cache would never hit.
    """
    sent = {key: value for key, value in schema.items() if key not in ("minimum", "maximum")}
    for key in sent.keys() & {"properties", "$defs"}:
        sent[key] = {name: as_sent(inner) for name, inner in schema[key].items()}
    return sent


def describe(schema: Schema) -> str:
    """State the format in words, since many servers ignore a schema, refuse it or hide it from the model."""
    numbered_keys: dict[str, list[str]] = {}
    shown = {}
    for name, field in schema["properties"].items():
        if "$ref" in field:
            numbered_keys.setdefault(field["$ref"], []).append(name)
        if len(numbered_keys.get(field.get("$ref", ""), ())) <= 1:
            shown[name] = resolved(field, schema)
    lines = [f"Reply with one JSON object of this form, with no other keys: {_form(record(shown))}"]
    for first, *others in numbered_keys.values():
        if others:
            lines.append(f"It has such an entry for each of {first} to {others[-1]}, in order.")
    return "\n".join(lines)


def _form(schema: Schema) -> str:
    if schema["type"] != "object":
        return f"<{_wanted(as_sent(schema))}>"
    return "{" + ", ".join(f'"{name}": {_form(field)}' for name, field in schema["properties"].items()) + "}"


def conforms(value: Any, schema: Schema) -> bool:
    """Check a value against a schema, since not all servers enforce the one that they are sent."""
    return next(mismatches(value, schema), None) is None


def mismatches(value: Any, schema: Schema, root: Schema | None = None, path: str = "") -> Iterator[str]:
    """Say how a value departs from a schema, as in "it lacks `criterion_2.holds`"."""
    root = root or schema
    schema = resolved(schema, root)
    place = f"`{path}`" if path else "it"
    if schema["type"] != "object":
        expected = str if schema["type"] == "string" else int
        # `isinstance` would take True for an integer.
        if type(value) is not expected or not _is_allowed(value, schema):
            yield f"{place} is {json.dumps(value)[:30]}, not {_wanted(schema)}"
    elif not isinstance(value, dict):
        yield f"{place} is not an object with {', '.join(list(schema['properties'])[:3])}"
    else:
        prefix = f"{path}." if path else ""
        for name, field in schema["properties"].items():
            if name in value:
                yield from mismatches(value[name], field, root, prefix + name)
            else:
                yield f"it lacks `{prefix}{name}`"
        for name in value:
            if name not in schema["properties"]:
                yield f"it has `{prefix}{name[:30]}`, which was not asked for"


def _is_allowed(value: Any, schema: Schema) -> bool:
    if "maximum" in schema:
        return bool(schema["minimum"] <= value <= schema["maximum"])
    return "enum" not in schema or value in schema["enum"]


def _wanted(schema: Schema) -> str:
    choices = [schema["minimum"], schema["maximum"]] if "maximum" in schema else schema.get("enum")
    if not choices:
        return "a whole number" if schema["type"] == "integer" else "text"
    if schema["type"] == "integer":
        return f"a whole number from {min(choices)} to {max(choices)}"
    return " or ".join(map(json.dumps, choices))
