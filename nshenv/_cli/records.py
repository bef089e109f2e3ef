"""The commands that write, describe and validate records."""

import json
from pathlib import Path
from typing import Annotated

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
    from .._storage.arguments import newest_record
    from .._storage.save import to_json
    from .record_view import everything, summary

    if record and python:
        raise BadParameter("give a record or --python, not both")
    found = newest_record(record) if record else here(python, timeout)
    if format is Format.json:
        print(to_json(found), end="")
        return
    lines = everything(found) if all_fields else summary(found)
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
    from .._probes import launcher, slurm
    from .._storage.save import to_json

    if output and "{node}" in output and launcher.local_rank():
        return
    is_saved = output not in (None, "-")
    with keeping_code(limits(max_file_size, max_patch_size) if patch and is_saved else None) as kept:
        record = here(
            python,
            timeout,
            variables=variable or (),
            skip=skip or (),
            inputs=input or None,
            builds=is_saved if builds is None else builds,
        )
    for problem in record.problems or ():
        say(f"{problem.field}: {problem.message}")
    if not is_saved:
        print(to_json(record), end="")
        return
    from .._code.record_patch import save_with_patch
    from .._storage.save import to_document
    from .._system.files import Content

    path = Path(str(output).replace("{node}", slurm.node_name()))
    file = Content(path, to_json(record).encode())
    patch_file = save_with_patch(
        to_document(record), file, kept, force, deadline_in(max(timeout, DEFAULT_TIMEOUT))
    )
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
    from .._model.plausibility import doubts_about
    from .._storage.arguments import every_record
    from .._storage.documents import UnreadableError
    from .._storage.load import Loader
    from .._system.text import printable

    loader, status = Loader(strict=True), 0
    for name, outcome in (item for file in files for item in every_record(loader, file)):
        if isinstance(outcome, NshenvError):
            say(describe(outcome))
            status = max(status, 2 if isinstance(outcome, UnreadableError) else 1)
            continue
        doubts = doubts_about(outcome)
        for doubt in doubts:
            say(f"{name}: {'' if strict else 'warning: '}{doubt.field}: {doubt.message}")
        if strict and doubts:
            status = max(status, 1)
        else:
            print(printable(f"{name}: valid"))
    raise Exit(status)


def schema(
    plain: Annotated[
        bool, Option("--plain", help="Standard keywords only, for ajv and for generators of types.")
    ] = False,
) -> None:
    """Print the record's JSON schema (draft 2020-12)."""
    from .._model.schema import plain_form
    from .._sections.root import EnvironmentConfig

    full = EnvironmentConfig.model_json_schema()
    print(json.dumps(plain_form(full) if plain else full, indent=1))
