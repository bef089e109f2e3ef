"""Runs the examples of each page in order, in a fresh repository.

A block whose first or second line is `# name.py` or `# name.sh` is saved under that name. Other Python is run.
In a console block, `...` stands for any output; a command shown without output must succeed.
"""

import os
import re
import shutil
import sys

import pytest

import regenerate
from support import BIN, PROJECT, UV, commit, run, write

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
# Missing imports are ignored, as the manual advises: nshconfig and nshtrainer have no `py.typed`.
# mypy would spend a minute on the frameworks' own source. pyright reads only what it needs, and checks those calls.
MYPY_SETTINGS = """
[mypy]
check_untyped_defs = True
ignore_missing_imports = True
[mypy-torch.*,lightning.*,pytorch_lightning.*,transformers.*,accelerate.*,numpy.*,nshtrainer.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
# Without this, pyright reads every model in transformers.
TRANSFORMERS_STUB = """
from typing import Any
from transformers.trainer import Trainer as Trainer
from transformers.trainer_callback import TrainerCallback as TrainerCallback
from transformers.training_args import TrainingArguments as TrainingArguments
def __getattr__(name: str) -> Any: ...
"""
SHOWS_A_FAILURE = (
    r'^(The results \D+)?\d+ (significant|commits)|^Cannot tell|"significant": true|was not started|\[stale'
)


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def saved_name(block):
    match = re.match(r"(?:#!.*\n)?# (\w+\.(?:py|sh))\n", block)
    return match and match[1]


def run_console(block):
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
        finished = run("bash", "-c", f"exec 2>&1; {command}", status=None)
        assert finished.returncode == int(bool(re.search(SHOWS_A_FAILURE, shown))), finished.stdout
        pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("..."))).replace(r"\ .*\ ", r"\ .*")
        assert not shown or re.fullmatch(pattern, " ".join(finished.stdout.split())), finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples(page, repo, request):
    if "sbatch --wait" in page.read_text():
        request.getfixturevalue("slurm")
    commit(repo, {".gitignore": "__pycache__\n"})
    os.environ.update(PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}", LC_COLLATE="C")
    os.environ["UV_CACHE_DIR"] = run(UV, "cache", "dir").stdout.strip()
    os.environ |= {"XDG_CACHE_HOME": str(repo.parent / "cache")} if "bisect " in page.read_text() else {}
    for language, block in blocks(page):
        if name := saved_name(block):
            write(repo, {name: block})
        elif language == "python":
            run(
                sys.executable,
                write(repo.parent, {"example.py": block}) / "example.py",
                env={"PYTHONPATH": repo},
            )
        elif language == "console":
            run_console(block)
        else:
            # The test below runs the README's first command, and .ci/run its second.
            assert language == "text" or (page.name == "README.md" and "pip install" in block)


def test_the_python_examples_use_public_names_and_pass_mypy_and_pyright(node_tools, tmp_path):
    examples = {
        saved_name(block) or f"{page.stem.lower()}_{number}.py": block
        for page in PAGES
        for number, (language, block) in enumerate(blocks(page))
        if language == "python"
    }
    assert len(examples) > 15
    assert not [
        name
        for name, block in examples.items()
        if re.search(r"nshenv[\w.]*(\.| import )_|type: ignore", block)
    ]
    mistakes = "import nshenv\nnshenv.cluster.gather(skipp='git')\nnshenv.record_run('run', seed='one')\n"
    # As installed, so that the checkers treat nshenv as a library.
    shutil.copytree(PROJECT / "nshenv", tmp_path / "site" / "nshenv")
    folder = write(tmp_path / "examples", {**examples, "mistakes.py": mistakes, "mypy.ini": MYPY_SETTINGS})
    installed = {"PYTHONPATH": tmp_path / "site"}
    mypy = run(BIN / "mypy", ".", cwd=folder, env=installed, status=1)
    write(folder, {"typings/transformers/__init__.pyi": TRANSFORMERS_STUB})
    pyright = run(
        node_tools / "pyright",
        "--pythonpath",
        sys.executable,
        *folder.glob("*.py"),
        cwd=folder,
        env=installed,
        status=1,
    )
    for finished in (mypy, pyright):
        places = re.findall(r"(\w+\.py:\d+)[\d: -]+error", finished.stdout)
        assert places == ["mistakes.py:2", "mistakes.py:3"], finished.stdout


@pytest.mark.slow
def test_the_readmes_install_command(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests")
    clone = shutil.copytree(PROJECT, tmp_path / "clone", ignore=ignored)
    run(sys.executable, "-m", "venv", "fresh")
    path = f"{tmp_path}/fresh/bin{os.pathsep}{os.environ['PATH']}"
    assert (
        f"{tmp_path}/fresh/bin/python"
        in run(
            "bash", "-c", blocks(PAGES[0])[0][1], cwd=clone, env={"PATH": path, "PIP_COMPILE": "false"}
        ).stdout
    )


def test_the_field_reference_is_current():
    assert regenerate.PAGE.read_text() == regenerate.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text())
    assert links
    for file, anchor in links:
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
        ]
