"""Writes docs/fields.md from the models."""

from pathlib import Path

from nshenv import EnvironmentConfig

PAGE = Path(__file__).parents[1] / "docs" / "fields.md"
_HEAD = """# Fields

Generated from the models by `tests/field_reference.py`. Every field is optional and defaults to null. The
[kind](comparing.md#kinds) says how much a difference matters; in a nested section, each field's own kind counts.
"""


def _type(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if schema["type"] == "array":
        return f"list of {_type(schema.get('items') or schema['prefixItems'][0])}"
    if schema["type"] == "object":
        return f"dict of {_type(schema['additionalProperties'])}"
    return schema.get("format", schema["type"])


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
            lines.append(f"| `{name}` | {_type(field)} | {field['x-kind']} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
