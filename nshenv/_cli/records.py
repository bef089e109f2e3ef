"""The commands that write, describe and validate records."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from .._model.capture import DEFAULT_TIMEOUT
from .._system.errors import NshenvError, describe
from .._system.time_limit import deadline_in
from .options import (
    Force,
    Format,
    Inputs,
    MaxFileSize,
    MaxPatchSize,
    OutputFormat,
    Python,
    Timeout,
    Variables,
    here,
    limits,
)
from .output import print_markdown, print_table, say

if TYPE_CHECKING:
    from .._storage.run import Run

_LONG_AGO = "1970-01-02T00:00:00Z"


def _newest_run(path: Path) -> "Run":
    """Return the record that a path stands for; for a folder, its newest attempt."""
    from .._model.types import parse_moment
    from .._storage.finding import runs_at
    from .._storage.run import Opener

    found = runs_at(path)
    own = [files for files in found if files.name == str(path)] or found
    opener = Opener()
    runs = [opener.open(files.attempts[-1]) for files in own]
    newest = max(runs, key=lambda run: parse_moment(run.document.get("captured_at") or _LONG_AGO).timestamp())
    count = sum(len(files.attempts) for files in own)
    if path.is_dir() and (count > 1 or newest.is_refused):
        say(f"{newest.name} is the newest of {count}{', and was refused' if newest.is_refused else ''}")
    return newest


def show(
    record: Annotated[
        Path | None,
        Argument(
            metavar="RECORD", help="A saved record, a checkpoint, a run's folder, or - for standard input."
        ),
    ] = None,
    all_fields: Annotated[bool, Option("--all", help="Every field that has a value.")] = False,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Describe this environment, or a saved one, on one screen."""
    from .._model.document import to_json

    if record and python:
        raise BadParameter("give a record or --python, not both")
    run = _newest_run(record) if record else here(python, timeout)
    if format is Format.json:
        print(to_json(run.document), end="")
        return
    from .record_view import everything, summary

    lines = everything(run) if all_fields else summary(run)
    if format is Format.markdown:
        print_markdown(["Field", "Value"], lines)
    elif lines:
        print_table(lines)


def capture(
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write here. With {node} in the name, once per node."),
    ] = None,
    force: Force = False,
    patch: Annotated[bool, Option(help="With -o, write uncommitted changes beside the record.")] = True,
    max_file_size: MaxFileSize = 1,
    max_patch_size: MaxPatchSize = 10,
    variable: Variables = None,
    skip: Annotated[list[str] | None, Option(metavar="PATH", help="Leave this field unread.")] = None,
    input: Inputs = None,
    builds: Annotated[
        bool | None, Option(help="Record each package's build.", show_default="with -o")
    ] = None,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write this environment's record as JSON."""
    from .._code.record_patch import keeping_code
    from .._model.document import problems_of, to_json
    from .._probes.schedulers import launcher, slurm

    if output and "{node}" in output and launcher.local_rank():
        return
    is_saved = output not in (None, "-")
    with keeping_code(limits(max_file_size, max_patch_size) if patch and is_saved else None) as kept:
        run = here(
            python,
            timeout,
            variables=variable or (),
            skip=skip or (),
            inputs=input or None,
            builds=is_saved if builds is None else builds,
        )
    for field, message in problems_of(run.document).items():
        say(f"{field}: {message}")
    if not is_saved:
        print(to_json(run.document), end="")
        return
    from .._code.record_patch import save_with_patch
    from .._system.files import Content

    path = Path(str(output).replace("{node}", slurm.node_name()))
    file = Content(path, to_json(run.document).encode())
    patch_file = save_with_patch(run.document, file, kept, force, deadline_in(max(timeout, DEFAULT_TIMEOUT)))
    if patch_file:
        say(f"Wrote the uncommitted changes to {patch_file}")


def validate(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="Saved records, runs' folders, or - for standard input.")
    ],
    strict: Annotated[
        bool, Option("--strict", help="Also reject values that cannot be true, such as rank 9 of 2.")
    ] = False,
) -> None:
    """Check that saved records are sound."""
    from .._sections.table import FIELDS
    from .._storage.documents import UnreadableError
    from .._storage.finding import files_at
    from .._storage.run import Opener
    from .._system.text import printable

    opener = Opener(strict=True)

    def status_of(file: str) -> int:
        run = opener.open(file)
        implausible = FIELDS.implausible(run.document)
        for path, reason in implausible.items():
            say(f"{run.name}: {'' if strict else 'warning: '}{path}: {reason}")
        if strict and implausible:
            return 1
        print(printable(f"{run.name}: valid"))
        return 0

    def status_of_error(error: NshenvError) -> int:
        say(describe(error))
        return 2 if isinstance(error, UnreadableError) else 1

    statuses = [0]
    for path in files:
        try:
            found = [file for file, _ in files_at(path)]
        except NshenvError as error:
            found = []
            statuses.append(status_of_error(error))
        for file in found:
            try:
                statuses.append(status_of(file))
            except NshenvError as error:
                statuses.append(status_of_error(error))
    raise Exit(max(statuses))


def schema(
    plain: Annotated[
        bool, Option("--plain", help="Standard keywords only, for ajv and for generators of types.")
    ] = False,
) -> None:
    """Print the record's JSON schema (draft 2020-12)."""
    from .._sections.root import EnvironmentConfig
    from .._sections.schema import plain_form

    full = EnvironmentConfig.model_json_schema()
    print(json.dumps(plain_form(full) if plain else full, indent=1))
