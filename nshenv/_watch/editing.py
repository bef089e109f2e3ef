"""Making one record of parts of several, with what each knows and does not."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from .._model.annotations import hidden_fields
from .._model.paths import matcher
from .._sections.bookkeeping import EnvironmentProblemConfig
from .._sections.root import EnvironmentConfig

_Record = TypeVar("_Record", bound=EnvironmentConfig)


def edited(
    record: _Record,
    values: Mapping[str, Any],
    *,
    now_known: Collection[str] = (),
    not_recorded: Iterable[str] = (),
    problems: Mapping[str, str] | None = None,
) -> _Record:
    """Return a record with other top fields. What it said of the paths `now_known` goes, and the rest is added."""
    hidden = tuple(hidden_fields(type(record)))
    is_known, is_users = matcher(tuple(name for name in now_known if name not in hidden)), matcher(hidden)
    kept = [item for item in record.problems or () if not is_known(tuple(str(item.field).split(".")))]
    added = [
        EnvironmentProblemConfig(field=path, message=message) for path, message in (problems or {}).items()
    ]
    unknown = {path for path in record.not_recorded or () if not is_known(tuple(path.split(".")))}
    update = {name: value for name, value in values.items() if not is_users((name,))}
    return record.model_copy(
        update={**update, "problems": kept + added, "not_recorded": sorted({*unknown, *not_recorded})}
    )


def merged(record: _Record, other: EnvironmentConfig, names: Collection[str]) -> _Record:
    """Return a record with some top fields of another."""
    is_taken = matcher(tuple(names))
    return edited(
        record,
        {name: getattr(other, name) for name in names},
        now_known=names,
        not_recorded=[path for path in other.not_recorded or () if is_taken(tuple(path.split(".")))],
        problems={
            str(item.field): str(item.message)
            for item in other.problems or ()
            if is_taken(tuple(str(item.field).split(".")))
        },
    )
