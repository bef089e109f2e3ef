"""YAML as people and Lightning write it, read with PyYAML's safe loader."""

from collections.abc import Iterator
from typing import Any

import yaml

from .._regex import regex
from .._system.errors import NshenvError
from .objects import TOO_DEEP, Object, as_plain_data

_PYTHON_TAG = "tag:yaml.org,2002:python/"


class _Loader(yaml.SafeLoader):
    """Also takes the tags of Python objects, which Lightning's `hparams.yaml` has, and imports none of them."""


def _tagged(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if tag == "tuple":
        return loader.construct_yaml_seq(node)
    return _object(loader, tag, node)


def _object(loader: _Loader, tag: str, node: Any) -> Iterator[Object]:
    """Yield an object and then fill it, as PyYAML's constructors do so that a value may hold itself."""
    form, _, name = tag.partition(":")
    result = Object(name)
    yield result
    if isinstance(node, yaml.SequenceNode):
        result.arguments = loader.construct_sequence(node)
        return
    parts = loader.construct_mapping(node)
    if form in ("object/apply", "object/new"):
        result.arguments, result.state = parts.get("args", []), parts.get("state")
        result.items = parts.get("dictitems", {})
    else:
        result.state = parts


def _boolean(loader: _Loader, node: yaml.ScalarNode) -> bool | str:
    # A writer of YAML 1.2 does not quote `on` or `no`, which is text there; a boolean field takes either.
    return {"true": True, "false": False}.get(node.value.lower(), str(node.value))


_Loader.add_multi_constructor(_PYTHON_TAG, _tagged)
_Loader.add_multi_constructor("!", _tagged)
_Loader.add_constructor("tag:yaml.org,2002:bool", _boolean)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


class _ExponentLoader(_Loader):
    """Also takes `1e-05` for a number, as YAML 1.2 does. PyYAML writes the text "1e-05" in the same way."""


_ExponentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", regex(r"[-+]?[0-9]+[eE][-+][0-9]+\Z"), list("-+0123456789")
)


def parse(text: str, has_bare_exponents: bool) -> Any:
    """Return a YAML document as JSON's types."""
    try:
        return as_plain_data(yaml.load(text, _ExponentLoader if has_bare_exponents else _Loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise NshenvError(f"it is not YAML: {error.problem}{place}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError):
        raise NshenvError(
            "it is not YAML: it holds a character or a value that YAML does not allow"
        ) from None
    except RecursionError:
        raise NshenvError(TOO_DEEP) from None
