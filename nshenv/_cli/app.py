"""The `nshenv` program. A command imports what it needs when it runs, since imports are most of its time."""

from collections.abc import Callable
from typing import Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

from . import comparing, records, reproducing, running


class _Command(TyperCommand):
    """Names arguments as a manual page does, without their Python types, and ends with an example."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.replace("{", "").replace("}", "") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            name, text = parameter.get_help_record(ctx) or ("", "")
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((str(parameter.metavar), text))
            elif name:
                sections["Options"].append((name, text))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\nExample:\n  nshenv {self.name} {self.epilog}\n")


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


_VERSION = Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _top(version: bool = _VERSION) -> None:
    """What a training run ran on, what changed since, and how to get it back.

    Exit status: 0 for success; 1 for a difference, a rejected record or nothing to resume; 2 for
    wrong use or unusable input.
    """


# Each command, with the arguments of its example.
_COMMANDS: dict[Callable[..., None], str] = {
    running.run: "-o runs/monday -- python train.py --lr 0.1",
    records.show: "runs/monday",
    records.capture: "-o environment.json",
    records.validate: "--strict runs/monday",
    records.schema: "--plain > environment.schema.json",
    comparing.ls: "runs --where status=ok --sort eval_loss",
    comparing.diff: "runs/monday runs/friday --ignore context",
    comparing.why: "results/metrics.json",
    reproducing.bisect: "runs/monday runs/friday -- python -m pytest tests/test_model.py",
    comparing.lock: "env.lock --ignore python_packages.ipython",
    comparing.check: "env.lock",
    reproducing.export: "runs/monday > requirements.txt",
    reproducing.snapshot: "../frozen -- sbatch job.sh",
    reproducing.pack: "runs/monday -o monday.zip",
    reproducing.restore: "runs/monday ../restored",
    reproducing.rerun: "monday.zip ../again",
    running.resume: "checkpoints",
}
for command, example in _COMMANDS.items():
    # What follows the first word of the command that `run` is given is that command's, also without `--`.
    settings = {"allow_interspersed_args": command is not running.run}
    app.command(cls=_Command, epilog=example, context_settings=settings)(command)
