"""Writes the field reference, and the samples of the present format, from the models.

The samples of earlier formats are never written again: they are what later releases must open.
"""

import json
from pathlib import Path

from nshenv import EnvironmentConfig
from nshenv._compare.lock import LOCK_VERSION, make_lock
from nshenv._model.document import to_json
from nshenv._sections.table import FIELDS
from nshenv._storage.run import Run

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
    newest = Run.open(max(FORMATS.glob("record-*.json"))).document
    run = Run({**dict.fromkeys(FIELDS.top), **newest, "schema_version": FIELDS.format})
    (FORMATS / f"record-{FIELDS.format}.json").write_text(to_json(run.document))
    lock = make_lock(run, include="code,inputs,rounding")
    (FORMATS / f"lock-{LOCK_VERSION}.json").write_bytes(lock.to_bytes())
    schema = json.dumps(EnvironmentConfig.model_json_schema(), indent=1)
    (FORMATS / f"schema-{FIELDS.format}.json").write_text(schema + "\n")


if __name__ == "__main__":
    PAGE.write_text(page())
    write_samples()
