"""The `nshenv` program. A command imports what it needs when it runs, since imports are most of its time."""

from typing import Annotated

from typer import Exit, Option, Typer

from . import clusters, comparing, explaining, records, reproducing, restoring, running

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


# What follows the command's first word is the command's, also without `--`.
app.command(context_settings={"allow_interspersed_args": False})(running.run)
for command in (
    records.show,
    records.capture,
    records.validate,
    records.schema,
    explaining.ls,
    comparing.diff,
    explaining.bisect,
    comparing.lock,
    comparing.check,
    reproducing.export,
    reproducing.snapshot,
    reproducing.pack,
    restoring.restore,
    restoring.rerun,
    clusters.resume,
):
    app.command()(command)
