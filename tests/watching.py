"""What the tests of a watch share."""

import sys
from pathlib import Path

import nshenv
from support import cli, write


def watched(*command, script=None, folder="../run", options=(), **more):
    """Run a command, or a script as `train.py`, under `nshenv run`; return its newest record and how it finished."""
    if script is not None:
        write(".", {"train.py": script})
        command = (sys.executable, "train.py", *command)
    finished = cli("run", "-o", folder, *options, "--", *command, **more)
    return nshenv.load(max(Path(folder).glob("environment*.json"))), finished
