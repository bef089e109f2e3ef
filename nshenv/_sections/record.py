"""What the record's root can do. Its fields are in `root`."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, GetJsonSchemaHandler, model_validator
from typing_extensions import Self

from .._model.document import Document, edited
from .._model.fields import declaration_of
from .._model.paths import dotted
from .._model.types import outline_of
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.time_limit import DEFAULT_TIMEOUT
from . import schema
from .base import Section
from .boundary import to_document, unsavable_fields
from .capture import capture_with, with_bookkeeping
from .subclass import custom_templates_of, is_ours, our_base
from .subclass_reading import build
from .table import FIELDS, with_own_fields_renamed

Terms = str | Iterable[str]

_LONGEST_LIST = 120
_FIELDS_SHOWN = 3


class _Abridged:
    """Stands for a value in a `repr`: a collection by its size, and a section by its first few fields."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        value = self._value
        if isinstance(value, dict) or (isinstance(value, list) and len(repr(value)) > _LONGEST_LIST):
            return f"<{len(value)} items>"
        if not isinstance(value, BaseModel):
            return repr(value)
        simple = [f"{name}={item!r:.60}" for name, item in vars(value).items() if isinstance(item, str | int)]
        return f"{type(value).__name__}({', '.join([*simple[:_FIELDS_SHOWN], '...'])})"


def _narrowed_to(model: Any, value: Any) -> Any:
    """Return a section, or a collection of sections, as plain data with only the fields that `model` has."""
    if value is None or not (isinstance(model, type) and issubclass(model, BaseModel)):
        return copy.copy(value)
    if isinstance(value, dict):
        return {key: _narrowed_to(model, item) for key, item in value.items()}
    if not isinstance(value, BaseModel):
        return [_narrowed_to(model, item) for item in value]
    return {
        name: _narrowed_to(outline_of(field.annotation).item, getattr(value, name, None))
        for name, field in model.model_fields.items()
    }


class Record(Section):
    """The methods of `EnvironmentConfig`."""

    @classmethod
    def from_current_environment(
        cls,
        root_config: object = None,
        model: object = None,
        datamodule: object = None,
        *,
        base_dir: PathLike | None = None,
        log_dir: PathLike | None = None,
        checkpoint_dir: PathLike | None = None,
        stdio_dir: PathLike | None = None,
        seed: int | None = None,
        git_root: PathLike | None = None,
        variables: Terms = (),
        skip: Terms = (),
        python: PathLike | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        strict: bool = False,
        params: object = None,
        inputs: PathLike | Iterable[PathLike] | None = None,
        builds: bool = False,
    ) -> Self:
        """Capture this process's environment. A field that cannot be read is null and listed in `problems`.

        Args:
            root_config: Its class is recorded. One with nshtrainer's `id` and `directory`, or with a
                `trainer` that has them, also supplies the four directories.
            model: A class or instance. Its source file is the first place where a repository is sought.
            datamodule: A class or instance.
            base_dir: With the next three, the run's directories. Files in them are not code.
            seed: The seed, if it is not in `PL_GLOBAL_SEED`.
            git_root: The repository to describe.
            variables: Names of more environment variables to record.
            skip: Dotted paths to leave unread, such as `hardware` or `git.changes_sha256`.
            python: Another interpreter to describe.
            timeout: Seconds for the whole capture. What has not answered by then is a problem.
            strict: Raise `NshenvError` at the first field that cannot be read.
            params: The hyperparameters: a mapping, pydantic model, dataclass, Namespace or OmegaConf object.
            inputs: Files and folders that the run reads.
            builds: Record which build of each package is installed.

        Example:
            record = nshenv.EnvironmentConfig.from_current_environment(seed=7, params={"lr": 0.1})
        """
        options: Any = {name: value for name, value in locals().items() if name != "cls"}
        return capture_with(options, FIELDS.extended(custom_templates_of(cls)), cls._from_captured)

    @classmethod
    def _from_captured(cls, values: Document) -> Self:
        """Return the record of the capture under way, given the values of our own fields."""
        if is_ours(cls):
            return cls.model_validate(with_bookkeeping(values))
        record: Self = build(cls, values)
        templates = custom_templates_of(cls).items()
        declared = {dotted(template): declaration_of(template, field) for template, field in templates}
        noted = edited(with_bookkeeping(values), {}, problems=unsavable_fields(record))
        bookkeeping = our_base(cls)(
            problems=noted["problems"], not_recorded=noted["not_recorded"], subclass_fields=declared or None
        )
        return record.model_copy(
            update={name: getattr(bookkeeping, name) for name in bookkeeping.model_fields_set}
        )

    def fingerprint(self, only: Terms = (), ignore: Terms = ()) -> str:
        """Return the SHA-256 of all that counts in a diff, but for the results; or of the kinds and paths chosen.

        Example:
            key = record.fingerprint(only=["python", "packages"])
        """
        from .._compare.fingerprint import fingerprint_of  # The models lie below the comparison.

        return fingerprint_of(to_document(self), only, ignore)

    def to_nshtrainer(self) -> Any:
        """Return nshtrainer's own `EnvironmentConfig`, for a `TrainerConfig`, with the fields that it has.

        Example:
            config = nshtrainer.TrainerConfig(environment=record.to_nshtrainer())
        """
        try:
            from nshtrainer.util._environment_info import EnvironmentConfig as Theirs
        except ModuleNotFoundError as error:
            raise NshenvError(f"to_nshtrainer needs nshtrainer: {error}") from error
        return Theirs.model_validate(_narrowed_to(Theirs, self))

    @model_validator(mode="before")
    @classmethod
    def _drop_schema_key(cls, given: Any) -> Any:
        """Accept the `$schema` key by which a file names its schema for editors."""
        if isinstance(given, dict) and isinstance(given.get("$schema"), str):
            return {key: value for key, value in given.items() if key != "$schema"}
        return given

    def _identity(self) -> tuple[object, ...]:
        # The declaration follows from the class, and `save` adds it to a record that was made by hand.
        values = {**vars(self), "subclass_fields": None}
        return type(self), values, self.model_extra, self.__pydantic_private__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return self._identity() == other._identity()

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state["__dict__"]
        if not is_ours(type(self)):
            values = with_own_fields_renamed(values)
        super().__setstate__({**state, "__dict__": values})

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the JSON schema, which names its draft (2020-12), and has an id for this class and format."""
        identifier = f"urn:nshenv:format-{FIELDS.format}:{quote(cls.__name__)}"
        return schema.with_header({"$id": identifier, **super().model_json_schema(*args, **kwargs)})

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        result = handler(core_schema)
        schema.allow_schema_key(handler.resolve_ref_schema(result))
        return result

    def _repr_html_(self) -> str:
        from .._compare.notebook import record_as_html  # The models lie below the comparison.

        return record_as_html(to_document(self))

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in vars(self).items():
            if value is not None:
                yield name, _Abridged(value)
