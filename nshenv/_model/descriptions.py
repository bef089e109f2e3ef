"""The docstrings under a model's fields, which become the descriptions in its JSON schema.

pydantic can read them as each class is defined, but that is a tenth of a command's time, and only a
schema needs them.
"""

import ast
import inspect
import itertools
import textwrap

from pydantic import BaseModel


def _docstrings_in(cls: type) -> dict[str, str]:
    """Return the docstring of each field in one class's own body."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError, SyntaxError):
        return {}  # A frozen application, or a class that was typed at a prompt, has no source.
    docstrings = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field that has one, inherited fields included."""
    docstrings: dict[str, str] = {}
    for cls in reversed(model.__mro__):
        if cls is not BaseModel and issubclass(cls, BaseModel) and cls.model_fields:
            docstrings |= _docstrings_in(cls)
    return docstrings


def describe_own_fields(model: type[BaseModel]) -> None:
    """Set `description` on the fields that a class itself defines, as nshconfig does for any config."""
    for name, docstring in _docstrings_in(model).items():
        field = model.model_fields.get(name)
        if field is not None and field.description is None:
            field.description = docstring
