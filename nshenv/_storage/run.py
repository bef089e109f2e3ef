"""Run: opens anything that names a run, be it a record in memory, a file, a pack, a checkpoint or a folder."""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .._code.archive import Archive, is_archive
from .._model.document import Document, edited, items_of, value_at
from .._model.fields import Field, declared_in
from .._sections.capture import capture_document
from .._sections.table import FIELDS, with_own_fields_renamed
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import printable
from . import documents, formats
from .facts import Facts, Recent
from .finding import file_of
from .numbering import REFUSED_SUFFIX
from .search import find_record, not_a_record_class

if TYPE_CHECKING:
    from .._sections.root import EnvironmentConfig

Source: TypeAlias = "EnvironmentConfig | PathLike"
RecordClass: TypeAlias = "type[EnvironmentConfig] | None"
"""A user's subclass of the record; None for none."""


def is_record(value: object) -> bool:
    """Return whether a value is a record's model. If the models were never imported, it cannot be."""
    root = sys.modules.get("nshenv._sections.root")
    return root is not None and isinstance(value, root.EnvironmentConfig)


def require_record_class(cls: object) -> None:
    """Raise unless a `cls` argument is None, `EnvironmentConfig` or a subclass."""
    root = sys.modules.get("nshenv._sections.root")
    if cls is None or (root and isinstance(cls, type) and issubclass(cls, root.EnvironmentConfig)):
        return
    raise not_a_record_class(cls)


def _is_subclass(cls: RecordClass) -> bool:
    return cls is not None and cls.__module__ != "nshenv._sections.root"


def _checked(value: Any, field: Field) -> Any:
    """Return the JSON of one of our own fields. Raise `LookupError`, `TypeError` or `ValueError` if it is unsound."""
    if value is None:
        return None
    if field.to_json:
        return field.to_json(value)

    def section(given: Any) -> dict[str, Any]:
        if not isinstance(given, dict) or field.inner is None:
            raise TypeError("it is no section")
        return {name: _checked(part, field.inner[name]) for name, part in given.items()}

    if field.collection is None:
        return section(value)
    if not isinstance(value, field.collection):
        raise TypeError("it is another collection")
    items = {key: section(item) for key, item in items_of(value).items()}
    return items if field.collection is dict else list(items.values())


class Run:
    """One attempt's record, and the file that it came from."""

    def __init__(
        self,
        document: Document,
        file: Path | None = None,
        name: str | None = None,
        recent: Recent | None = None,
    ) -> None:
        self.document = document
        self.file = file
        self.name = name or printable(str(file or "the record"))
        """What messages call it."""
        self.folder: str | None = None
        """The run's folder, if this attempt stands for the whole run."""
        self.output: Path | None = None
        """The file or folder by which it was named, if that is one that it wrote."""
        self._recent = recent

    @classmethod
    def open(cls, source: Source, record_class: RecordClass = None) -> "Run":
        """Return the run that a record, a file or a folder names. Of a run's attempts, the last that was accepted."""
        if is_record(source):
            return cls.of(source)
        return Opener(record_class).open(file_of(source))

    @classmethod
    def of(cls, record: Any) -> "Run":
        """Return the run of a record's model."""
        from .._sections.boundary import to_document  # This needs pydantic, which the model has imported.

        return cls(formats.upgraded(to_document(record)))

    @classmethod
    def here(cls, record_class: RecordClass = None, **options: Any) -> "Run":
        """Capture this environment, to compare it with a record. This process's own command is no part of that."""
        if record_class is not None and _is_subclass(record_class):
            document = cls.of(record_class.from_current_environment(**options)).document
        else:
            document = capture_document(**options)
        return cls(edited(document, {"argv": None}, not_recorded=["argv"]), name="here")

    @functools.cached_property
    def facts(self) -> Facts:
        """What the record knows."""
        return Facts(self.document, self._recent)

    @functools.cached_property
    def record(self) -> "EnvironmentConfig":
        """The record's model, without a subclass's own fields."""
        from .._sections.root import EnvironmentConfig
        from .load import to_record

        return to_record(self.document, EnvironmentConfig)

    @functools.cached_property
    def pack(self) -> Archive | None:
        """The pack that the record is in, checked against its digests; None if it is in none."""
        if self.file is None:
            return None
        with documents.naming(self.file):
            if not is_archive(self.file):
                return None
            pack = Archive(self.file)
            pack.verify()
        return pack

    @property
    def is_refused(self) -> bool:
        """Whether the attempt was not allowed to run."""
        return bool(self.file and self.file.name and self.file.with_suffix(REFUSED_SUFFIX).exists())

    @property
    def node(self) -> str | None:
        """The name of the host on which it was captured."""
        name: str | None = value_at(self.document, "slurm", "hostname") or value_at(
            self.document, "linux", "hostname"
        )
        return name


class Opener:
    """Opens files. Runs from one opener share their equal sections, which saves most of the work."""

    def __init__(self, record_class: RecordClass = None, *, strict: bool = False) -> None:
        """Without a class, a record keeps the fields that it declares. `strict` refuses all that the schema does."""
        self._class = record_class if _is_subclass(record_class) else None
        self._strict = strict
        self._reader = documents.RecordReader()
        self._checked = Recent()
        self._flattened = Recent()

    def _checked_top(self, name: str, value: Any) -> Any:
        field = FIELDS.top[name]
        if field.inner is None or field.collection is list or not isinstance(value, dict):
            return _checked(value, field)
        return self._checked.results(name, value, lambda key, part: _checked({key: part}, field)[key])

    def _plainly_sound(self, fields: dict[str, Any]) -> Document | None:
        """Return a record that is sound as it stands; None if pydantic must convert it, or say what is wrong."""
        if self._class or self._strict or with_own_fields_renamed(fields).keys() != fields.keys():
            return None
        document = {}
        try:
            for name in fields.keys() & FIELDS.top.keys():
                document[name] = self._checked_top(name, fields[name])
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        declared = {field.alias[0] for field in declared_in(document).values()} - FIELDS.top.keys()
        is_newer = (document.get("schema_version") or 0) > FIELDS.format
        if is_newer or fields.keys() - document.keys() != declared:
            return None
        return formats.upgraded({name: document.get(name, value) for name, value in fields.items()})

    def from_data(self, data: Any, name: str, file: Path | None = None) -> Run:
        """Return the run in what a file holds. `name` is what messages call the file."""
        prefix, fields = find_record(data, name)
        document = self._plainly_sound(fields)
        if document is None:
            from .load import validated_document  # This needs pydantic, which is slow to import.

            document = validated_document(prefix, fields, name, self._class, self._strict)
        return Run(document, file, name, self._flattened)

    def from_text(self, text: str, name: str) -> Run:
        """Return the run in JSON text."""
        with documents.naming(name):
            return self.from_data(documents.parse(text.encode()), name)

    def open(self, file: PathLike) -> Run:
        """Return the run in one file, in another tool's folder, or for `-` on standard input. An error names it."""
        path = None if str(file) == documents.STANDARD_INPUT else Path(file)
        name = printable(str(file)) if path else "standard input"
        with documents.naming(name):
            data = documents.in_time(lambda: self._reader.read(file)) if path else None
            return self.from_data(data or formats.read(file), name, path)

    def open_each(self, files: Sequence[str]) -> Iterator[Run | NshenvError]:
        """Yield the run in each file that a search has found, or why it cannot be opened."""

        def attempt(file: str) -> Run | NshenvError:
            try:
                return self.open(file)
            except NshenvError as error:
                return error

        if len(files) == 1:  # It may be a pipe, which has all the time that it likes.
            yield attempt(files[0])
            return
        results = documents.each_in_time([functools.partial(attempt, file) for file in files])
        for file, result in zip(files, results, strict=True):
            yield result or documents.UnreadableError(f"{printable(file)}: {documents.NO_ANSWER}")
