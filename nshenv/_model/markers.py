"""What a field says beside its type. The field table is made from these alone."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._system.errors import NshenvError


class Kind(str, enum.Enum):
    """Marks what a difference in a field means. Diff, locks, fingerprints and the schema read it.

    Example:
        class Lab(nshenv.EnvironmentConfig):
            dataset: Annotated[str | None, nshenv.Kind.INPUTS] = None
    """

    RESULTS = "results"
    PYTHON = "python"
    PACKAGES = "packages"
    PLATFORM = "platform"
    ACCELERATOR = "accelerator"
    CODE = "code"
    NUMERICS = "numerics"
    PARAMS = "params"
    INPUTS = "inputs"
    BUILDS = "builds"
    ROUNDING = "rounding"
    CONTEXT = "context"
    VOLATILE = "volatile"

    def __str__(self) -> str:
        return self.value

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "x-kind": self.value}

    @property
    def is_significant(self) -> bool:
        """Whether a difference of this kind counts without being asked for."""
        return self not in (Kind.CONTEXT, Kind.VOLATILE)


class Scope(enum.Flag):
    """Marks what a top field describes, so that `nshenv run` knows where to get it."""

    INTERPRETER = enum.auto()
    """The Python that runs the user's code, which need not be the one that runs nshenv."""
    NODE = enum.auto()
    """The machine on which that Python runs."""
    PROCESS = enum.auto()
    """The variables with which that Python was started."""
    PROGRAM = enum.auto()
    """What only the program can tell, by a `record_run` or a callback."""


@dataclass(frozen=True)
class Since:
    """Marks the format that brought a field. In an older record or lock, the field is unknown."""

    format: int

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "x-since": self.format}


@dataclass(frozen=True)
class Personal:
    """Marks a field that names a person, a host or a job. An anonymous pack drops it."""

    is_author: bool = False
    """Whether it names whoever wrote the code. A record that may be uploaded drops those too."""


class Main:
    """Marks a field without which its kind says little. A record that lacks it cannot vouch for that kind."""


class Gathered:
    """Marks a field that fills up while a run goes on. Until the run has ended well, what it lacks is unknown."""


class PlainKeys:
    """Marks a dict whose keys never hold a dot, so that a misspelt path is not taken for a key."""


@dataclass(frozen=True)
class Trimmed:
    """Marks a field of which only a part is compared, shown and locked."""

    trim: Callable[[Any], Any]


@dataclass(frozen=True)
class ComparedAs:
    """Marks a field whose values have several spellings. The function gives the one by which they compare."""

    normalize: Callable[[Any], Any]


@dataclass(frozen=True)
class Plausible:
    """Marks a test for values that have the right type and yet cannot be true, such as rank 9 of 2.

    The test gets the value and its section, and returns what is wrong or None. It is no part of the type, because
    a variable can say anything, and a record of that must still load.
    """

    test: Callable[[Any, Mapping[str, Any]], str | None]


@dataclass(frozen=True, eq=False)
class KeyKinds:
    """Marks the keys of a dict field whose kind is not the field's own."""

    kinds: Mapping[str, Kind]
    since: Mapping[str, int] = field(default_factory=dict)
    """The format that brought a key, for those that the field's first format did not record."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "x-key-kinds": {key: kind.value for key, kind in self.kinds.items()}}


@dataclass(frozen=True)
class ReadBy:
    """Marks the function that fills a field during a capture. It is called with no arguments.

    If it raises, or returns what the field cannot hold, the field stays at its default and the record
    gains a problem that says why.

    Example:
        class Lab(nshenv.EnvironmentConfig):
            folder: Annotated[str | None, nshenv.ReadBy(os.getcwd)] = None
    """

    reader: Callable[[], Any]

    def __post_init__(self) -> None:
        if not callable(self.reader):
            raise NshenvError(
                f"ReadBy takes a function, not a {type(self.reader).__name__}: write ReadBy(f), not ReadBy(f())"
            )


@dataclass(frozen=True)
class ReadFrom:
    """As `ReadBy`, for a section that describes one of several things. The reader is given that thing."""

    reader: Callable[[Any], Any]
