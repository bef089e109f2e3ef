"""Writes the field reference, and the samples of the present format, from the models.

The samples of earlier formats are never written again: they are what later releases must open.
"""

import json
from pathlib import Path

import nshenv
from nshenv import EnvironmentConfig
from nshenv._sections.root import SCHEMA_VERSION
from nshenv._storage.any_record import AnyRecord

PAGE = Path(__file__).parents[1] / "docs" / "fields.md"
FORMATS = Path(__file__).parent / "data" / "formats"
_HEAD = """# Fields

Generated from the models by `tests/regenerate.py`. Every field is optional and defaults to null. The
[kind](comparing.md#kinds) says how much a difference matters; in a nested section, each field's own kind counts.
A field that came with a later [format](record.md#formats) says so.
"""


def _type(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if schema["type"] == "object" and schema["additionalProperties"] in (True, {}):
        return "dict of JSON values"
    if schema["type"] == "array":
        return f"list of {_type(schema.get('items') or schema['prefixItems'][0])}"
    if schema["type"] == "object":
        return f"dict of {_type(schema['additionalProperties'])}"
    return "duration" if "pattern" in schema else schema.get("format", schema["type"])


def page():
    schema, lines = EnvironmentConfig.model_json_schema(), [_HEAD]
    for model in (schema, *schema["$defs"].values()):
        lines += [
            f"## {model['title']}",
            "",
            model["description"],
            "",
            "| Field | Type | Kind | Meaning |",
            "|---|---|---|---|",
        ]
        for name, field in model["properties"].items():
            keys = ", ".join(f"`{key}`" for key in field.get("x-key-kinds", ()))
            meaning = field["description"] + (f" They are {keys}." if keys else "")
            meaning += f" Since format {field['x-since']}." if "x-since" in field else ""
            lines.append(f"| `{name}` | {_type(field)} | {field['x-kind']} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def write_samples():
    """The sample record keeps its values. A new field is null in it until someone gives it one."""
    record = nshenv.load(max(FORMATS.glob("record-*.json")), cls=AnyRecord)
    record.schema_version = SCHEMA_VERSION
    nshenv.save(record, FORMATS / f"record-{SCHEMA_VERSION}.json", overwrite=True)
    lock = FORMATS / f"lock-{SCHEMA_VERSION}.json"
    nshenv.write_lock(lock, record, include="code,inputs,rounding", overwrite=True)
    schema = json.dumps(EnvironmentConfig.model_json_schema(), indent=1)
    (FORMATS / f"schema-{SCHEMA_VERSION}.json").write_text(schema + "\n")


if __name__ == "__main__":
    PAGE.write_text(page())
    write_samples()
