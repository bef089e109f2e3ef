"""The commands that write, describe and validate records."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._system.errors import NshenvError, describe
from .._system.files import Content
from .._system.text import printable
from .._system.time_limit import DEFAULT_TIMEOUT, deadline_in
from . import options
from .options import here, limits
from .output import say
from .parsing import argument, command, repeated, switch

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


def _print_appendix(paths: list[Path]) -> None:
    from .._storage.finding import RunFiles, runs_at
    from .._storage.run import Opener
    from .appendix_view import print_appendix

    opener = Opener()
    opened = []
    attempts = []
    for files in {files.name: files for path in paths for files in runs_at(path)}.values():
        ran = [file for file in files.attempts if file not in files.refused]
        sound = []
        for run in opener.open_each(ran):
            if isinstance(run, NshenvError):
                say(f"Left out {run}")
            else:
                sound.append(run)
        attempts += sound
        if sound:
            opened.append((RunFiles(files.name, tuple(ran)), sound[-1]))
    if not opened:
        raise NshenvError("none of these runs has an attempt that ran and can be read")
    print_appendix(opened, attempts)


@command(
    "runs/monday",
    argument(
        "records",
        nargs="*",
        type=Path,
        metavar="RECORD",
        help="A record, a run's folder, a file that a run wrote, or - for standard input.",
    ),
    switch("--all", dest="all_fields", help="Show every field that has a value."),
    options.FORMAT,
    options.PYTHON,
    options.TIMEOUT,
)
def show(records: list[Path], all_fields: bool, format: str, python: str | None, timeout: float) -> None:
    """Describe this environment, or a saved one, on one screen.

    With --format markdown, several runs or a folder of them give an appendix for a paper.
    """
    from .._model.document import to_json
    from .._storage.finding import find_runs

    if records and python:
        raise NshenvError("give a record or --python, not both")
    if format == "markdown" and not all_fields and len(find_runs(records)) > 1:
        _print_appendix(records)
        return
    if len(records) > 1:
        raise NshenvError(
            "show takes one record. For several, use --format markdown, `nshenv ls` or `nshenv diff`"
        )
    record = records[0] if records else None
    try:
        run = _newest_run(record) if record else here(python, timeout)
    except NshenvError as error:
        if record is None:
            raise
        from .._storage.writers import run_that_wrote

        run = run_that_wrote(record, error)
        say(f"{record} was written by {run.name}")
    if format == "json":
        print(to_json(run.document), end="")
        return
    from .record_view import print_record

    print_record(run, format, all_fields)


@command(
    "-o environment.json",
    argument(
        "-o", "--output", metavar="FILE", help="Write here. With {node} in the name, write once per node."
    ),
    options.FORCE,
    switch(
        "--patch", default=True, help="With -o, write uncommitted changes beside the record. On by default."
    ),
    options.MAX_FILE_SIZE,
    options.MAX_PATCH_SIZE,
    options.VARIABLES,
    repeated("--skip", metavar="PATH", help="Leave this field unread."),
    options.INPUTS,
    switch("--builds", default=None, help="Record each package's build. On by default with -o."),
    options.PYTHON,
    options.TIMEOUT,
)
def capture(
    output: str | None,
    force: bool,
    patch: bool,
    max_file_size: float,
    max_patch_size: float,
    variables: list[str],
    skip: list[str],
    inputs: list[str],
    builds: bool | None,
    python: str | None,
    timeout: float,
) -> None:
    """Write this environment's record as JSON."""
    from .._code.worktree import KeptCode, keeping_code
    from .._model.document import problems_of, to_json
    from .._probes import launcher, slurm

    if output and "{node}" in output and launcher.local_rank():
        return
    is_saved = output not in (None, "-")
    builds = is_saved if builds is None else builds
    with keeping_code(
        KeptCode(limits(max_file_size, max_patch_size)) if patch and is_saved else None
    ) as kept:
        run = here(python, timeout, variables=variables, skip=skip, inputs=inputs or None, builds=builds)
    for field, message in problems_of(run.document).items():
        say(f"{field}: {message}")
    if not is_saved:
        print(to_json(run.document), end="")
        return
    from .._code.patch_builder import save_with_patch

    path = Path(str(output).replace("{node}", slurm.node_name()))
    file = Content(path, to_json(run.document).encode())
    patch_file = save_with_patch(run.document, file, kept, force, deadline_in(max(timeout, DEFAULT_TIMEOUT)))
    if patch_file:
        say(f"Wrote the uncommitted changes to {patch_file}")


@command(
    "--strict runs/monday",
    argument(
        "files", nargs="+", type=Path, metavar="FILE", help="Records, runs' folders, or - for standard input."
    ),
    switch("--strict", help="Also reject what cannot be true, such as rank 9 of 2."),
)
def validate(files: list[Path], strict: bool) -> int:
    """Check that saved records are valid."""
    from .._sections.table import FIELDS
    from .._storage.documents import UnreadableError
    from .._storage.finding import files_at
    from .._storage.run import Opener

    opener = Opener(strict=True)
    statuses = [0]

    @contextlib.contextmanager
    def noting_failure() -> Iterator[None]:
        try:
            yield
        except NshenvError as error:
            say(describe(error))
            statuses.append(2 if isinstance(error, UnreadableError) else 1)

    found = []
    for path in files:
        with noting_failure():
            found += [file for file, _ in files_at(path)]
    for file in found:
        with noting_failure():
            run = opener.open(file)
            implausible = FIELDS.implausible(run.document)
            for field, reason in implausible.items():
                say(f"{run.name}: {'' if strict else 'warning: '}{field}: {reason}")
            if strict and implausible:
                statuses.append(1)
            else:
                print(printable(f"{run.name}: valid"))
    return max(statuses)


@command(
    "--plain > environment.schema.json",
    switch("--plain", help="Use standard keywords only, for ajv and for generators of types."),
)
def schema(plain: bool) -> None:
    """Print the record's JSON schema (draft 2020-12)."""
    from .._sections.root import EnvironmentConfig
    from .._sections.schema import plain_form

    full = EnvironmentConfig.model_json_schema()
    print(json.dumps(plain_form(full) if plain else full, indent=1))
