"""The commands. Each imports what it needs, since imports are most of its time."""

import enum
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option, Typer

from .._model.capture import DEFAULT_TIMEOUT
from .._system.errors import NshenvError, describe
from .options import (
    Force,
    Format,
    Ignore,
    Include,
    MaxFileSize,
    MaxPatchSize,
    Only,
    OutputFormat,
    Python,
    Timeout,
    here,
    limits,
)
from .output import print_markdown, print_table, progress, say

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Record = Annotated[Path, Argument(metavar="RECORD", help="A saved record, or a checkpoint that holds one.")]
Destination = Annotated[Path, Argument(metavar="DEST", help="A folder that is empty or does not exist.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"nshenv {version('nshenv')}")
        raise Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """What a training run ran on, what changed since, and how to get it back.

    Exit status: 0 for success; 1 for a difference, a rejected record or nothing to resume; 2 for
    wrong use or unusable input.
    """


@app.command()
def show(
    record: Annotated[Path | None, Argument(metavar="RECORD", help="A saved record or a checkpoint.")] = None,
    all_fields: Annotated[bool, Option("--all", help="Every field that has a value.")] = False,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Describe this environment, or a saved one, on one screen."""
    from .._storage.load import load
    from .._storage.save import to_json
    from .show import everything, summary

    if record and python:
        raise BadParameter("give a record or --python, not both")
    found = load(record) if record else here(python, timeout)
    if format is Format.json:
        print(to_json(found), end="")
    elif format is Format.markdown:
        print_markdown(["Field", "Value"], everything(found) if all_fields else summary(found))
    elif lines := everything(found) if all_fields else summary(found):
        print_table(None, lines)


@app.command()
def capture(
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write here. With {node} in the name, once per node."),
    ] = None,
    force: Force = False,
    patch: Annotated[bool, Option(help="With -o, write uncommitted changes beside the record.")] = True,
    max_file_size: MaxFileSize = 1,
    max_patch_size: MaxPatchSize = 10,
    variable: Annotated[list[str] | None, Option(metavar="NAME", help="Record this variable too.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="PATH", help="Leave this field unread.")] = None,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write this environment's record as JSON."""
    from .._probes import launcher, slurm
    from .._storage.save import to_json

    if output and "{node}" in output and launcher.local_rank():
        return
    record = here(python, timeout, variables=variable or (), skip=skip or ())
    for problem in record.problems or ():
        say(f"{problem.field}: {problem.message}")
    if output in (None, "-"):
        print(to_json(record), end="")
        return
    from .._reproduce.record_patch import save_with_patch

    path = Path(str(output).replace("{node}", slurm.node_name()))
    save_with_patch(record, path, limits(max_file_size, max_patch_size) if patch else None, force)


@app.command()
def validate(files: Annotated[list[Path], Argument(metavar="FILE", help="Saved records.")]) -> None:
    """Check that saved records are sound."""
    from .._sections.root import EnvironmentConfig
    from .._storage.documents import UnreadableError
    from .._storage.load import Loader
    from .._system.text import printable

    loader, status = Loader(strict=True), 0
    for file in files:
        try:
            loader.load(file, EnvironmentConfig)
            print(printable(f"{file}: valid"))
        except NshenvError as error:
            say(describe(error))
            status = max(status, 2 if isinstance(error, UnreadableError) else 1)
    raise Exit(status)


@app.command()
def schema() -> None:
    """Print the record's JSON schema (draft 2020-12)."""
    from .._sections.root import EnvironmentConfig

    print(json.dumps(EnvironmentConfig.model_json_schema(), indent=1))


@app.command()
def diff(
    records: Annotated[list[Path], Argument(metavar="RECORD", help="Records, checkpoints or folders.")],
    only: Only = None,
    ignore: Ignore = None,
    all_fields: Annotated[bool, Option("--all", help="Volatile fields too.")] = False,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Compare one record with this environment, or several with each other."""
    from .._compare.diff import diff_named
    from .._compare.sources import gather_sources
    from .._model.selection import Selection
    from .._sections.root import EnvironmentConfig
    from .diff_view import print_diff

    selection = Selection.parse(EnvironmentConfig, only or (), ignore or ())
    with progress() as step:
        named = gather_sources(records, step)
    if python and len(named) > 1:
        raise BadParameter(
            "--python stands for this environment, which only a single record is compared with"
        )
    result = diff_named(named, selection, all_fields, lambda: here(python, timeout, skip=["argv"]))
    print_diff(result, format.value)
    raise Exit(int(bool(result)))


@app.command()
def lock(
    file: Annotated[Path, Argument(metavar="FILE", help="Where to write the lock.")],
    only: Only = None,
    ignore: Ignore = None,
    include: Include = None,
    force: Force = False,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Lock this environment's Python, packages, platform and GPUs."""
    from .._compare.lock import write_lock

    if str(file) == "-":
        raise BadParameter("a lock is written to a file, not to standard output")
    record = here(python, timeout)
    write_lock(file, record, only=only or (), ignore=ignore or (), include=include or (), overwrite=force)


@app.command()
def check(
    file: Annotated[Path, Argument(metavar="FILE", help="A lock, a record or a checkpoint.")],
    only: Only = None,
    ignore: Ignore = None,
    include: Include = None,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Hold this environment against a lock or a record."""
    from .._compare.gate import Gate
    from .diff_view import print_diff

    gate = Gate.open(file, only or (), ignore or (), include or ())
    violations = gate.violations(here(python, timeout))
    print_diff(violations, format.value)
    raise Exit(int(bool(violations)))


class _PackageFormat(str, enum.Enum):
    requirements = "requirements"
    conda = "conda"


@app.command()
def export(
    record: Record,
    format: Annotated[
        _PackageFormat, Option(help="For pip and uv, or for conda.")
    ] = _PackageFormat.requirements,
) -> None:
    """Print a record's packages as a list that installs."""
    from .._reproduce.export import as_conda, as_requirements
    from .._storage.load import load

    result = (as_conda if format is _PackageFormat.conda else as_requirements)(load(record))
    print(result.text, end="")
    for note in result.notes:
        say(note)


@app.command()
def snapshot(
    dest: Destination,
    command: Annotated[
        list[str] | None,
        Argument(metavar="COMMAND", help="After --, a command to run in the snapshot."),
    ] = None,
    root: Annotated[
        Path | None, Option(help="A path in the repository; by default the working directory.")
    ] = None,
    submodules: Annotated[bool, Option(help="Copy submodules too.")] = True,
    include: Annotated[list[str] | None, Option(metavar="PATTERN", help="Copy these files too.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="PATTERN", help="Do not copy these files.")] = None,
    chdir: Annotated[
        bool, Option(help="Run COMMAND in the snapshot's copy of the working directory.")
    ] = True,
    max_file_size: MaxFileSize = 1,
    max_patch_size: MaxPatchSize = 10,
) -> None:
    """Freeze the code as it is now. Prints the snapshot's path, or runs COMMAND on the frozen code."""
    from .._reproduce.snapshot import enter, take

    dest, sizes = Path(os.path.realpath(dest)), limits(max_file_size, max_patch_size)
    with progress() as step:
        take(dest, root, submodules, include or (), exclude or (), limits=sizes, on_progress=step)
    if not command:
        print(dest)
        return
    with enter(dest, chdir=chdir):
        try:
            status = subprocess.call(command)
        except OSError as error:
            raise NshenvError(f"the snapshot is taken, but in {os.getcwd()}, {describe(error)}") from error
    raise Exit(status if status >= 0 else 128 - status)


def _confirm(installs: bool) -> None:
    warning = "Installing runs code that the record names. " if installs else ""
    print(f"{warning}Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is None or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise NshenvError("nothing was restored; to go on without being asked, pass --yes")


@app.command()
def restore(
    record: Record,
    dest: Destination,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    code_only: Annotated[bool, Option("--code-only", help="Build no virtualenv.")] = False,
    repo: Annotated[str | None, Option(metavar="PATH|URL", help="Fetch the commit from here.")] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="Build on this interpreter.")] = None,
    patch: Annotated[Path | None, Option(help="The patch, if it is not beside the record.")] = None,
    no_patch: Annotated[bool, Option("--no-patch", help="Restore the commit without its changes.")] = False,
) -> None:
    """Rebuild a run's code in DEST/code and its packages in DEST/venv."""
    from .._reproduce.plan import make_plan
    from .._reproduce.restore import carry_out
    from .._system.text import printable
    from .diff_view import print_diff

    plan = make_plan(record, dest, repo=repo, python=python, patch=patch or not no_patch, code_only=code_only)
    lines = [f"{number}. {step}" for number, step in enumerate(plan.steps(), 1)]
    lines += (printable(f"Note: {note}") for note in plan.notes)
    print("Plan:", *lines, sep="\n  ", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        return
    if not yes:
        _confirm(installs=plan.python is not None)
    # A status line would hide git's request for a password.
    restored = carry_out(plan, say)
    for note in restored.notes:
        say(note)
    if restored.venv is None:
        print("Only the code was restored, and only the code is compared.")
    print_diff(restored.diff, Format.table.value)
    if restored.command:
        print(
            f"\nThe recorded command, with paths in the checkout moved to the restored one:\n  {restored.command}"
        )
    raise Exit(int(not restored.matches))


@app.command()
def resume(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder that holds the checkpoints.")],
    pipeline_stages: Annotated[
        int | None, Option(min=1, help="Number of pp<k> folders; by default the most that any has.")
    ] = None,
) -> None:
    """Print the newest complete checkpoint. Exits 1 if there is none yet, 2 if none is usable."""
    from ..cluster import resolve_resume_path

    if not (path := resolve_resume_path(folder, strict=True, pipeline_stages=pipeline_stages)):
        raise Exit(1)
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
