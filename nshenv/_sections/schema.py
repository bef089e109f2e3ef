"""The two forms of a model's JSON schema."""

from typing import Any

_DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"
_SCHEMA_KEY = {"type": "string", "description": "Where an editor finds this schema. It is not kept."}
# The keywords that hold schemas by name. Under them, `title` is a field and not a keyword.
_MAPS = ("properties", "$defs")


def with_header(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema that names its draft."""
    return {"$schema": _DRAFT_2020_12, **schema}


def allow_schema_key(schema: dict[str, Any]) -> None:
    """Let a record name its schema under `$schema`, although that is no field."""
    schema["patternProperties"] = {r"^\$schema$": {"type": "string"}}


def _simplified(schema: Any, *, keeps_title: bool) -> Any:
    if isinstance(schema, list):
        return [_simplified(option, keeps_title=False) for option in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        # A generator of types makes an alias of every field that has a title.
        is_unwanted = keyword.startswith("x-") or (keyword == "title" and not keeps_title)
        if is_unwanted or (keyword, value) == ("format", "path"):
            continue
        if keyword in _MAPS:
            result[keyword] = {
                name: _simplified(item, keeps_title=keyword == "$defs") for name, item in value.items()
            }
        elif keyword == "prefixItems":
            result["items"] = value[0]  # The record's only tuple has items of one type.
        else:
            result[keyword] = _simplified(value, keeps_title=False)
    return result


def plain_form(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the record's schema for strict validators and generators of types. It accepts the same records.

    It names no draft, and has only keywords that draft 7 and draft 2020-12 share, so validators of either take it.
    """
    result: dict[str, Any] = _simplified(schema, keeps_title=True)
    del result["$schema"], result["patternProperties"]
    result["$id"] += ":plain"
    result["properties"]["$schema"] = _SCHEMA_KEY
    return result
