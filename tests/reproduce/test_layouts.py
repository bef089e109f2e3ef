"""A run of each usual layout repeats from its pack, with the checkout, the virtualenv and the run's folder gone."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from support import PROJECT, UV, Venv, cli, commit, git, pyproject, run, skip_for_want_of, wheel, write

pytestmark = pytest.mark.network

EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "compiled", -1, NULL};
    PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
WITH_EXTENSION = {
    "setup.py": "from setuptools import *; setup(name='net', version='1', ext_modules=[Extension('fast', ['fast.c'])])",
    "fast.c": EXTENSION,
    ".gitignore": "*.so\nbuild\n*.egg-info\n",
}


def script(expression, imports="net"):
    return {
        "train.py": f"import {imports}\nprint({expression})\nopen('result.txt', 'w').write(str([{expression}]))\n"
    }


def setup_py(home):
    commit(
        ".", {"setup.py": "from setuptools import setup; setup(name='net', version='1', py_modules=['net'])"}
    )
    commit(".", {"net.py": "X = 1"})
    venv = Venv(home / "venv").install(".")
    commit(
        ".",
        {"net.py": "X = 'moved on after the install'"} | {"scripts/train.py": script("net.X")["train.py"]},
    )
    return [venv.python, "scripts/train.py"]


def poetry(home):
    project = """
        [tool.poetry]
        name = "net"
        version = "1.0"
        packages = [{include = "net", from = "src"}]
        [build-system]
        requires = ["poetry-core"]
        build-backend = "poetry.core.masonry.api"
    """
    commit(
        ".",
        {"pyproject.toml": project, "src/net/__init__.py": "X = 2"}
        | script("net.X, six.__version__", "net, six"),
    )
    return [Venv(home / "venv").install("six==1.16.0", "-e", ".").python, "train.py"]


def uv_workspace(home):
    build = '\n[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    top = '[project]\nname = "top"\nversion = "1"\ndependencies = ["net"]\n[tool.uv.workspace]\nmembers = ["libs/*"]\n'
    files = {
        "pyproject.toml": top + "[tool.uv.sources]\nnet = {workspace = true}",
        "libs/net/src/net/__init__.py": "X = 3",
    }
    write(
        ".",
        files
        | {"libs/net/pyproject.toml": f'[project]\nname = "net"\nversion = "1"{build}'}
        | script("net.X"),
    )
    run(UV, "sync", "--python", sys.executable)
    commit(".")
    return [UV, "run", "train.py"]


def setuptools_scm(home):
    project = (
        pyproject("net")
        .replace('version = "1.0"', 'dynamic = ["version"]')
        .replace('64"', '64", "setuptools-scm"')
    )
    project += '[tool.setuptools_scm]\n        version_file = "src/net/_version.py"'
    files = {"pyproject.toml": project, "src/net/__init__.py": "from ._version import version"}
    commit(".", files | {".gitignore": "_version.py\n*.egg-info"})
    git(".", "tag", "v1.2")
    venv = Venv(home / "venv").install("-e", ".")
    write(".", script("net.version, importlib.metadata.version('net')", "net, importlib.metadata"))
    return [venv.python, "train.py"]


def editable_c_extension(home):
    commit(".", WITH_EXTENSION | script("fast.__doc__", "fast"))
    return [Venv(home / "venv").install("-e", ".").python, "train.py"]


def c_extension_built_in_place(home):
    commit(".", WITH_EXTENSION | script("fast.__doc__", "fast"))
    run(sys.executable, "setup.py", "build_ext", "--inplace")
    return [Venv(home / "venv").python, "train.py"]


def micromamba(home):
    if not shutil.which("micromamba"):
        skip_for_want_of("micromamba")
    run("micromamba", "create", "-y", "-q", "-p", home / "venv", "-c", "conda-forge", "python=3.14", "toolz")
    run(UV, "pip", "install", "--python", home / "venv", "six==1.16.0")
    commit(".", script("toolz.__version__, six.__version__, sys.version", "toolz, six, sys"))
    return [home / "venv/bin/python", "train.py"]


def no_repository(home):
    shutil.rmtree(".git")
    write(".", {"net.py": "X = open('../config.txt').read()", "../config.txt": "4"} | script("net.X"))
    return [Venv(home / "venv").python, "train.py"]


def unpushed_commit_and_submodule(home):
    git(home, "clone", "--bare", Path.cwd(), "remote.git")
    git(".", "remote", "add", "origin", home / "remote.git")
    git(".", "fetch")
    commit(home / "library", {"net.py": "X = 5"})
    git(".", "submodule", "add", home / "library", "vendor")
    os.symlink("vendor/net.py", "net.py")
    commit(".", script("net.X, os.popen('git rev-parse HEAD').read()", "net, os"))
    write(".", {"vendor/net.py": "X = 'edited'"})
    return [Venv(home / "venv").python, "train.py"]


def ignored_data_and_hash_seed(home):
    commit(".", {".gitignore": "data\nlogs", "data/train.bin": "a b c d e f g", "logs/old": ""})
    write(".", script("list(set(open(sys.argv[1]).read().split())), open('logs/new', 'w').write('')", "sys"))
    os.environ["PYTHONHASHSEED"] = "1"
    return [Venv(home / "venv").python, "train.py", Path("data/train.bin").resolve()]


def private_index_of_the_project(home):
    # The public index has a package of this name and version too.
    wheel(home.parent / "index/six", "six", "1.16.0", {"six.py": "X = 'private'"})
    write(home.parent, {"index/six/index.html": '<a href="six-1.16.0-py3-none-any.whl">six</a>'})
    project = '[project]\nname = "top"\nversion = "1"\ndependencies = ["six"]\n'
    project += '[tool.uv.sources]\nsix = {index = "lab"}\n'
    project += f'[[tool.uv.index]]\nname = "lab"\nurl = "{(home.parent / "index").as_uri()}"\nexplicit = true'
    write(".", {"pyproject.toml": project} | script("six.X", "six"))
    run(UV, "sync", "--python", sys.executable)
    commit(".")
    return [".venv/bin/python", "train.py"]


def private_index_in_pips_settings(home):
    wheel(home.parent / "index/labnet", "labnet", "1.0")
    write(home.parent, {"index/labnet/index.html": '<a href="labnet-1.0-py3-none-any.whl">labnet</a>'})
    write(home.parent, {"pip.conf": f"[global]\nindex-url = {(home.parent / 'index').as_uri()}"})
    os.environ["PIP_CONFIG_FILE"] = str(home.parent / "pip.conf")
    venv = Venv(home / "venv")
    run(sys.executable, "-m", "pip", "--python", venv.python, "install", "labnet")
    commit(".", script("labnet.VERSION", "labnet"))
    return [venv.python, "train.py"]


def system_site_packages(home):
    run(UV, "venv", "--no-project", "--system-site-packages", "--python", sys.executable, home / "venv")
    run(UV, "pip", "install", "--python", home / "venv", wheel(home, "net", "1.0"))
    commit(".", script("net.VERSION, site.ENABLE_USER_SITE", "net, site"))
    return [home / "venv/bin/python", "train.py"]


def nshenv_from_a_clone(home):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "docs")
    venv = Venv(home / "venv").install(shutil.copytree(PROJECT, home / "clone", ignore=ignored))
    commit(".", script("nshenv.record_run('runs/own', skip='python_packages').seed", "nshenv"))
    return [venv.python, "train.py"]


def editable_install_from_elsewhere(home):
    commit(home / "net", {"pyproject.toml": pyproject("net"), "net.py": "X = 'committed'"})
    venv = Venv(home / "venv").install("-e", home / "net")
    write(home, {"net/net.py": "X = 'edited'", "tools/tool.py": "Y = 1"})
    commit(".", script("net.X, tool.Y", "net, tool"))
    os.environ["PYTHONPATH"] = str(home / "tools")
    return [venv.python, "train.py"]


LAYOUTS = [
    setup_py, poetry, uv_workspace, setuptools_scm, editable_c_extension, c_extension_built_in_place, micromamba,
    no_repository, unpushed_commit_and_submodule, ignored_data_and_hash_seed, private_index_of_the_project,
    private_index_in_pips_settings, system_site_packages, nshenv_from_a_clone, editable_install_from_elsewhere,
]  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_a_pack_repeats(layout, tmp_path, capfd):
    home = tmp_path / "home"
    commit(write(home / "project", {"README.md": ""}))
    os.chdir(home / "project")
    os.environ["PATH"] += f"{os.pathsep}{os.path.dirname(UV)}"
    printed = cli("run", "-o", home / "run", "--output", "result.txt", "--", *layout(home)).stdout
    assert nshenv.pack(home / "run", tmp_path / "run.zip") == []
    os.chdir(tmp_path)
    shutil.rmtree(home)
    for name in ("PYTHONHASHSEED", "PYTHONPATH"):
        os.environ.pop(name, None)
    if layout is private_index_of_the_project:
        plan = cli("restore", "run.zip", "elsewhere/again", "--dry-run").stdout
        assert f"Ask the project's index {(tmp_path / 'index').as_uri()} for six" in plan
    result = nshenv.rerun("run.zip", "elsewhere/again")
    assert str(result).startswith("The run repeated exactly.") and "1 output." in result.basis[0]
    assert capfd.readouterr().out == printed and not home.exists()
