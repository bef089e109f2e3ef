"""Hyperparameters of any usual container, as dotted keys and JSON values."""

import dataclasses
import enum
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from .._model.capture import current, not_looked_at
from .._regex import regex
from .._secrets.credentials import holds_secret
from .._secrets.redaction import MASK, own_secrets, redact, redact_arguments, redact_value
from .._system.errors import NshenvError
from .._system.text import encodable
from .._system.time_limit import keep_alive

THE_REST = "(the rest)"
"""In a record, the name of the entry that stands for those past a limit."""

_MOST_KEYS = 2000
_MOST_VALUES = 200_000
_MAX_DEPTH = 20
_MAX_KEY = 200
_MAX_VALUE = 400
_SCALARS = (str, int, float, os.PathLike, type(None))
_ADDRESS = regex(r" at 0x[0-9a-fA-F]+")
# Hydra's run folder and the time differ in every run, and say nothing of it.
_CHANGES_EVERY_RUN = regex(r"\$\{(now|hydra):")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def bounded(value: Any, most: int = _MAX_VALUE) -> Any:
    """Return a JSON value as it is or, if it is long, as its start and a digest that still tells it apart."""
    text = value if isinstance(value, str) else json.dumps(value)
    return value if len(text) <= most else f"{text[: most // 2]}... (sha256 {_digest(value)})"


def _is_pydantic(value: object, *names: str) -> bool:
    """Return whether a value is of one of these classes of pydantic. If that was never imported, it cannot be."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(value, tuple(getattr(pydantic, name) for name in names))


def _omegaconf_items(config: Any) -> Iterable[tuple[Any, Any]]:
    """Yield the items of an OmegaConf container. An interpolation that fails stays as its text."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False)
    for key, text in written.items() if isinstance(written, dict) else enumerate(written):
        try:
            yield key, text if isinstance(text, str) and _CHANGES_EVERY_RUN.search(text) else config[key]
        except omegaconf.errors.OmegaConfBaseException:
            yield key, text


def _named_parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the fields or items of a value that has names for them; else None."""
    cls = type(value)
    if cls.__module__.startswith("omegaconf.") and isinstance(value, Mapping):
        return _omegaconf_items(value)
    if _is_pydantic(value, "BaseModel"):
        fields = {name: item for name, item in vars(value).items() if name in cls.model_fields}
        return (fields | (value.model_extra or {})).items()
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(cls):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(cls)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    is_namespace = any(base.__name__.endswith("Namespace") for base in cls.__mro__)
    has_repr = any("__repr__" in vars(base) for base in cls.__mro__[:-1])
    if hasattr(value, "__dict__") and (is_namespace or not has_repr):
        # An object that cannot describe itself is known by its class and its attributes.
        public = [(name, item) for name, item in vars(value).items() if not name.startswith("_")]
        return public if is_namespace else [("_class_", cls), *public]
    return None


def _listed_parts(value: Any) -> list[Any] | None:
    if isinstance(value, str | bytes | bytearray | range) or not isinstance(value, Sequence | Set):
        return None
    if type(value).__module__.startswith("omegaconf."):
        return [item for _, item in _omegaconf_items(value)]
    return sorted(value, key=repr) if isinstance(value, Set) else list(value)


class _Flattener:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.failures: dict[str, Exception] = {}
        self._secrets = own_secrets()
        self.count = 0

    def _scalar(self, key: str, value: Any) -> Any:
        """Return the JSON of a value that has no parts, with credentials masked."""
        if _is_pydantic(value, "Secret", "SecretStr", "SecretBytes"):
            return MASK
        if isinstance(value, enum.Enum):
            value = value.value if isinstance(value.value, str) else value.name
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            number = int(value) if isinstance(value, int) else float(value)
            if holds_secret(key, str(number)):
                return MASK
            return number if abs(number) < math.inf else str(number)
        if isinstance(value, os.PathLike):
            text = os.fsdecode(value)
        elif hasattr(value, "__qualname__"):
            text = f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        else:
            text = value if isinstance(value, str) else _ADDRESS.sub("", repr(value))
        return redact_value(key, encodable(str(text)), self._secrets)

    def _put(self, key: str, value: Any) -> None:
        key = bounded(redact(encodable(key), self._secrets), _MAX_KEY)
        while key in self.values:  # `{"a.b": 1, "a": {"b": 2}}`
            key += "'"
        self.values[key] = bounded(value)

    def _visit(self, key: str, value: Any, enclosing: tuple[int, ...]) -> None:
        if hasattr(value, "shape") and hasattr(value, "tolist") and not isinstance(value, type):
            shape = tuple(value.shape)
            if str(getattr(value, "device", "cpu")) != "cpu" or math.prod(shape) > _MOST_VALUES:
                raise NshenvError(f"an array of shape {shape} is too large, or on a GPU, and was not read")
            value = value.tolist()
        named = _named_parts(value)
        items = _listed_parts(value) if named is None else None
        if named is None and items is None:
            self._put(key, self._scalar(key, value))
        elif items is not None and all(isinstance(item, _SCALARS) for item in items):
            scalars = [self._scalar(key, item) for item in items]
            may_be_command = all(type(item) is str for item in scalars)
            self._put(key, redact_arguments(scalars) if may_be_command else scalars)
        else:
            parts = list(enumerate(items or ()) if named is None else named)
            if not parts and key:
                self._put(key, {})
            for name, part in parts:
                self.add(f"{key}.{name}" if key else str(name), part, (*enclosing, id(value)))

    def add(self, key: str, value: Any, enclosing: tuple[int, ...] = ()) -> None:
        """Add a value under a key. One that cannot be read costs no other."""
        keep_alive()
        self.count += 1
        # nshenv's or nshtrainer's record of an environment is no parameter.
        is_record = any(cls.__name__ == "EnvironmentConfig" for cls in type(value).__mro__)
        if is_record or id(value) in enclosing or self.count > _MOST_VALUES:
            return
        try:
            if len(enclosing) > _MAX_DEPTH:
                raise NshenvError(f"it is nested deeper than {_MAX_DEPTH} levels")
            self._visit(key, value, enclosing)
        except Exception as error:
            self.failures[key] = error


def flatten(params: object) -> tuple[dict[str, Any], dict[str, Exception]]:
    """Return the parameters by dotted key, and the error of each that could not be read.

    It runs the user's code and catches its errors, so it must be called within a supervised step.
    """
    if _named_parts(params) is None:
        raise NshenvError(
            "params must be a mapping, a pydantic model, a dataclass, a Namespace or an OmegaConf object, "
            f"not a {type(params).__name__}"
        )
    flattener = _Flattener()
    flattener.add("", params)
    if flattener.count > _MOST_VALUES:  # It is data, not hyperparameters.
        raise NshenvError(f"there are more than {_MOST_VALUES:,} values")
    items = sorted(flattener.values.items(), key=lambda item: (item[0].count("."), item[0]))
    values = dict(sorted(items[:_MOST_KEYS]))
    if items[_MOST_KEYS:]:
        values[THE_REST] = f"{len(items) - _MOST_KEYS} values (sha256 {_digest(items[_MOST_KEYS:])})"
    return values, flattener.failures


def read_params(params: object) -> dict[str, Any] | None:
    """Return the record's `params`. Each that cannot be read is a problem; with none given, it is not recorded."""
    if params is None:
        not_looked_at()
        return None
    values, failures = flatten(params)
    for key, error in failures.items():
        current().fail(key, error)
    return values
