"""The public names, the layers, the imports, and the installed wheel."""

import ast
import importlib
import importlib.util
import re
import shutil
from pathlib import Path

import pytest

import nshenv
from support import DATA, PROJECT, UV, Venv, commit, other_python, python, run

CLASSES = (
    "Config LinuxEnvironmentConfig HardwareConfig GPUConfig CUDAConfig PackageConfig SLURMInformationConfig"
)
CLASSES += " LSFInformationConfig PBSInformationConfig ClassInformationConfig SnapshotConfig LauncherConfig"
PUBLIC = {
    "nshenv": " ".join(f"Environment{name}" for name in f"{CLASSES} TorchConfig CondaConfig".split())
    + " GitRepositoryConfig save load diff write_lock check record_run CodeSnapshot restore NshenvError",
    "nshenv.cluster": "current_job is_requeued log_job_info TorchDistributedEnvironment clean_env"
    " resolve_resume_path gather",
    "nshenv.lightning": "EnvironmentDumpCallback",
    "nshenv.submitit": "submit map_array",
}
LAYERS = [
    "_system",
    "_git",
    "_model",
    "_probes",
    "_sections",
    "_storage",
    "_compare",
    "_reproduce",
    "cluster",
    "_runs",
    "lightning",
    "submitit",
    "_cli",
]


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names(module):
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(PUBLIC[module].split())
    assert all(callable(getattr(imported, name)) for name in imported.__all__)


def test_type_checkers_see_the_same_names():
    assert set(re.findall(r"(\w+) as \1", Path(nshenv.__file__).read_text())) == set(nshenv.__all__)


def test_imports_point_down_the_layers_only():
    files = [
        path
        for path in (PROJECT / "nshenv").rglob("*.py")
        if path.parent.name != "nshenv" or path.name[:2] != "__"
    ]
    assert len(files) > 50
    for path in files:
        parts = path.relative_to(PROJECT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                target = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(parts[:-1])
                )
                if target.split(".")[0] == "nshenv":
                    assert LAYERS.index(target.split(".")[1]) <= LAYERS.index(parts[1]), path


def test_importing_and_loading_imports_nothing_heavy():
    code = """
        import sys, nshenv, nshenv.cluster
        from nshenv import *
        diff(load(sys.argv[1]), sys.argv[1])
        print({"torch", "psutil", "git", "rich", "pynvml", "typer"} & set(sys.modules))
    """
    assert python(code, DATA / "formats/record-1.json") == "set()"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that git knows, apart from the checkout, with a wheel built from them."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(PROJECT / "nshenv", folder / "nshenv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    run(UV, "build", "--wheel", folder)
    return folder


@pytest.mark.parametrize(
    ("series", "origin", "resolution"),
    [
        ("3.10", "wheel", "lowest-direct"),
        ("3.10", "wheel", "highest"),
        ("3.10", "git", "highest"),
        ("3.13", "wheel", "lowest-direct"),
        ("3.13", "wheel", "highest"),
        ("3.13", "git", "highest"),
    ],
)
def test_an_install_without_extras_works_outside_the_checkout(
    source, repo, tmp_path, series, origin, resolution
):
    venv = Venv(tmp_path / "venv", other_python(series))
    requirement = (
        next(source.glob("dist/*.whl")) if origin == "wheel" else f"git+file://{source}@{commit(source)}"
    )
    # Named outright, the dependencies count as direct ones, and so get their lowest versions.
    venv.install("--resolution", resolution, "-r", source / "pyproject.toml", requirement)
    assert (venv.site / "nshenv" / "py.typed").exists()
    if resolution != "highest":
        assert (venv.site / "pydantic-2.10.0.dist-info").exists()
    command = venv.folder / "bin" / "nshenv"
    assert re.search(rf"Python +{series}\.", run(command, "show").stdout)
    for arguments in (
        "capture -o a.json",
        "validate a.json",
        "diff a.json",
        "lock env.lock",
        "check env.lock",
        "schema",
    ):
        assert run(command, *arguments.split()).stderr == ""
    assert nshenv.load("a.json").problems == []
    venv.add("late", "1.0")
    for arguments in ("diff a.json", "check env.lock"):
        assert "python_packages.late.version" in run(command, *arguments.split(), status=1).stdout
    for extra in ("lightning", "submitit"):
        assert f"nshenv[{extra}]" in run(venv.python, "-c", f"import nshenv.{extra}", status=1).stderr
