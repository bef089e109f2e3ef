"""Runs the examples of each page in order, in a fresh repository.

A block whose first or second line is `# name.py` or `# name.sh` is saved under that name. Other Python is run;
neighbouring blocks share a process, which spares their imports, and the type checkers see each alone.
In a console block, `...` stands for any output; a command shown without output must succeed.
"""

import ast
import importlib
import inspect
import itertools
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import nshenv
import regenerate
from support import BIN, PROJECT, UV, commit, git, npm_install, run, write

README = PROJECT / "README.md"
TUTORIAL = PROJECT / "docs" / "tutorial.md"
PAGES = [README, *sorted((PROJECT / "docs").glob("*.md"))]
INSTALL = 'pip install "git+<URL of this repository>"'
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


def is_run_as_python(example):
    language, block = example
    return language == "python" and not saved_name(block)


def run_examples(examples):
    for is_python, group in itertools.groupby(examples, is_run_as_python):
        if is_python:
            program = "\n".join(block for _, block in group)
            run(
                sys.executable,
                write(Path.cwd().parent, {"example.py": program}) / "example.py",
                env={"PYTHONPATH": Path.cwd()},
            )
            continue
        for language, block in group:
            if name := saved_name(block):
                write(Path.cwd(), {name: block})
            elif language == "console":
                run_console(block)
            else:
                assert language == "text"


def run_set_up(block):
    """Run some lines in one shell, and go on in the folder and with the PATH that they leave."""
    finished = run("bash", "-ec", f'{block}printf "\\n%s\\n%s" "$PWD" "$PATH"')
    folder, os.environ["PATH"] = finished.stdout.splitlines()[-2:]
    os.chdir(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_examples(page, repo, request):
    if "sbatch --wait" in page.read_text():
        request.getfixturevalue("slurm")
    commit(repo, {".gitignore": "__pycache__\n"})
    os.environ.update(PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}", LC_COLLATE="C")
    os.environ["UV_CACHE_DIR"] = run(UV, "cache", "dir").stdout.strip()
    os.environ |= {"XDG_CACHE_HOME": str(repo.parent / "cache")} if "bisect " in page.read_text() else {}
    examples = blocks(page)
    if page == README:
        # Its story is run with steps.md, its first command with the tutorial, and its test command by .ci/run.
        story = blocks(PROJECT / "docs" / "steps.md")
        examples = [example for example in examples if example not in story and example[0] != "sh"]
    run_examples(examples)


@pytest.mark.slow
@pytest.mark.network
def test_the_tutorial_from_an_empty_virtualenv(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.so", "tests", "docs")
    clone = shutil.copytree(PROJECT, tmp_path / "clone", ignore=ignored)
    git(clone, "init")
    git(clone, "add", ".")
    git(clone, "commit", "-m", "nshenv")
    os.environ.update(PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}", PIP_COMPILE="false")
    assert blocks(README)[0][1].startswith(INSTALL)
    assert INSTALL in blocks(TUTORIAL)[0][1]

    for language, block in blocks(TUTORIAL):
        if language == "sh":
            run_set_up(block.replace("<URL of this repository>", clone.as_uri()))
        else:
            run_examples([(language, block)])
    assert f"{tmp_path}/tutorial/venv/bin/python" in run("nshenv", "show").stdout


@pytest.mark.network
def test_the_python_examples_use_public_names_and_pass_mypy_and_pyright(tmp_path):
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
        npm_install("pyright@1") / "pyright",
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


def public_docstrings():
    """Those of public functions and classes. A model's own goes into the schema, so its methods stand in."""
    for module in (nshenv, importlib.import_module("nshenv.cluster")):
        for name in module.__all__:
            if not name.endswith("Config"):
                yield name, inspect.getdoc(getattr(module, name))
    for name in ("from_current_environment", "fingerprint", "to_nshtrainer"):
        yield name, inspect.getdoc(getattr(nshenv.EnvironmentConfig, name))
    # These are read as text, since to import them is to import their frameworks.
    for module in ("lightning", "transformers", "submitit"):
        for node in ast.parse((PROJECT / "nshenv" / f"{module}.py").read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield node.name, ast.get_docstring(node)


def test_each_public_function_has_an_example():
    for name, docstring in public_docstrings():
        _, heading, example = docstring.partition("\nExample:\n")
        assert heading, name
        ast.parse(textwrap.dedent(example))


def test_the_field_reference_is_current():
    assert regenerate.PAGE.read_text() == regenerate.page()


@pytest.mark.parametrize(
    "page", [*PAGES, PROJECT / "CONTRIBUTING.md", PROJECT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    assert links
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
