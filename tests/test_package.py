"""The public names, the layers, the imports, and the installed wheel."""

import ast
import graphlib
import importlib
import importlib.util
import inspect
import os
import re
import shutil
from pathlib import Path

import pytest

import nshenv
from nshenv._probes.request import CaptureOptions
from support import DATA, PROJECT, UV, Venv, commit, other_python, python, run, write

CLASSES = (
    "Config LinuxEnvironmentConfig HardwareConfig GPUConfig CUDAConfig PackageConfig SLURMInformationConfig"
)
CLASSES += " RunConfig InputConfig CondaPackageConfig ContainerConfig ProblemConfig SubclassFieldConfig"
CLASSES += " LSFInformationConfig PBSInformationConfig ClassInformationConfig SnapshotConfig LauncherConfig"
PUBLIC = {
    "nshenv": " ".join(f"Environment{name}" for name in f"{CLASSES} TorchConfig CondaConfig".split())
    + " GitRepositoryConfig save load diff write_lock check record_run CodeSnapshot restore NshenvError"
    + " why bisect list_runs pack rerun watch declare Section Kind ReadBy Diff Change Restored MismatchError",
    "nshenv.cluster": "current_job is_requeued log_job_info TorchDistributedEnvironment clean_env"
    " resolve_resume_path gather",
    "nshenv.lightning": "EnvironmentDumpCallback",
    "nshenv.transformers": "EnvironmentDumpCallback",
    "nshenv.submitit": "submit map_array",
}
LAYERS = [
    "_observer",
    "_regex",
    "_secrets",
    "_system",
    "_code",
    "_model",
    "_probes",
    "_sections",
    "_storage",
    "_compare",
    "cluster",
    "_watch",
    "_attempt",
    "_workspace",
    "_lineage",
    "_bisect",
    "_report",
    "lightning",
    "transformers",
    "submitit",
    "_cli",
]


NEED_TORCH = ("nshenv.lightning", "nshenv.transformers")


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=[pytest.mark.torch] * (name in NEED_TORCH)) for name in PUBLIC]
)
def test_the_public_names(module):
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(PUBLIC[module].split())
    assert all(callable(getattr(imported, name)) for name in imported.__all__)


def test_type_checkers_see_the_same_names():
    assert set(re.findall(r"(\w+) as \1", Path(nshenv.__file__).read_text())) == {*nshenv.__all__, "cluster"}


def import_graph():
    """The modules that each module imports, at the top, in a function or for type checkers alike."""
    files = {
        ".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (PROJECT / "nshenv").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        package = ".".join(path.relative_to(PROJECT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else source for name in names} & files.keys()
    assert "nshenv._sections.record" in graph["nshenv._sections.root"]
    # Two of a record's public methods are views of it as Facts, and import those when they are called.
    graph["nshenv._sections.record"] -= {"nshenv._compare.fingerprint", "nshenv._compare.notebook"}
    return graph


@pytest.mark.slow
def test_imports_point_down_the_layers_only():
    for module, imported in import_graph().items():
        if module not in ("nshenv", "nshenv.__main__"):
            layers = [LAYERS.index(name.split(".")[1]) for name in imported]
            assert max(layers, default=0) <= LAYERS.index(module.split(".")[1]), module


@pytest.mark.slow
def test_no_files_import_each_other_even_by_way_of_others():
    graph = import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_a_capture_option_is_typed_wherever_it_is_passed_on():
    parameters = inspect.signature(nshenv.EnvironmentConfig.from_current_environment).parameters
    assert list(CaptureOptions.__annotations__) == list(parameters)


@pytest.mark.slow
def test_importing_and_loading_imports_nothing_heavy():
    code = """
        import sys, nshenv, nshenv.cluster
        from nshenv import *
        diff(load(sys.argv[1]), sys.argv[1])
        print({"torch", "psutil", "git", "pynvml", "yaml"} & set(sys.modules))
    """
    assert python(code, DATA / "formats/record-1.json") == "set()"


# What depends most on the versions of Python and pydantic.
LAB_SCRIPT = """
    import dataclasses, pathlib, pickle, typing, nshenv, pydantic, yaml

    class Lab(nshenv.EnvironmentConfig):
        dataset: typing.Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: "v1")] = None

    class Root(pydantic.BaseModel):
        environment: Lab = Lab.empty()

    @dataclasses.dataclass(slots=True)
    class Plain:
        environment: Lab = Lab.empty()

    assert Root().environment is not Root().environment and Plain().environment is not Plain().environment
    record = Lab.from_current_environment(strict=True, skip="git")
    assert pickle.loads(pickle.dumps(record)) == record == Lab(record)
    pathlib.Path("../hparams.yaml").write_text(yaml.dump({"environment": record}))
    assert nshenv.load("../hparams.yaml", cls=Lab) == record
    pathlib.Path("../root.toml").write_text("[environment]\\nschema_version = 2\\npython_version = '3.1'")
    assert nshenv.load("../root.toml").python_version == "3.1"
    assert "description" in Root.model_json_schema()["$defs"]["Lab"]["properties"]["cwd"]
    print([change.path for change in nshenv.diff(record, record.model_copy(update={"dataset": "v2"})).changes])
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that git knows, apart from the checkout, with a wheel built from them."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        PROJECT / "nshenv", folder / "nshenv", ignore=shutil.ignore_patterns("__pycache__", "*.so")
    )
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    run(UV, "build", "--wheel", folder)
    return folder


def a_run_is_compared_packed_and_repeated(command, python):
    commit(".", {"train.py": "import sys; open('out.txt', 'w').write(sys.argv[2])"})
    for rate in ("1", "2"):
        run(
            command,
            "run",
            "-o",
            f"../lr{rate}",
            "--output",
            "out.txt",
            "--",
            python,
            "train.py",
            "--lr",
            rate,
        )
    assert "run.arguments.--lr" in run(command, "diff", "../lr1", "../lr2", status=1).stdout
    run(command, "pack", "../lr2", "-o", "../lr2.zip")
    with_uv = {"PATH": f"{os.environ['PATH']}{os.pathsep}{os.path.dirname(UV)}"}
    again = run(command, "rerun", "../lr2.zip", "../again", "--yes", "--python", python, env=with_uv)
    assert "The run repeated" in again.stdout and Path("../again/code/out.txt").read_text() == "2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("series", "origin", "resolution"),
    [
        ("3.10", "wheel", "lowest-direct"),
        ("3.13", "git", "highest"),
        ("3.14", "wheel", "highest"),
    ],
)
def test_an_install_without_extras_works_outside_the_checkout(
    source, repo, tmp_path, series, origin, resolution
):
    venv = Venv(tmp_path / "venv", other_python(series))
    requirement = (
        next(source.glob("dist/*.whl")) if origin == "wheel" else f"git+file://{source}@{commit(source)}"
    )
    if origin == "git":  # This one is built on a machine whose compiler does not work.
        tools = write(tmp_path / "tools", {"cc": "#!/bin/sh\nexit 127\n"})
        (tools / "cc").chmod(0o755)
        os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
    # Named outright, the dependencies count as direct ones, and so get their lowest versions.
    venv.install("--resolution", resolution, "-r", source / "pyproject.toml", requirement)
    assert (venv.site / "nshenv" / "py.typed").exists()
    assert (venv.site / "nshenv/_observer/libnshenv.so").exists()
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
    write("..", {"lab.py": LAB_SCRIPT})
    assert run(venv.python, "../lab.py").stdout == "['dataset']\n"
    venv.add("late", "1.0")
    for arguments in ("diff a.json", "check env.lock"):
        assert "python_packages.late.version" in run(command, *arguments.split(), status=1).stdout
    assert not re.search(r"<list|\{[A-Z]", run(command, "diff", "--help").stdout)
    if resolution == "highest":
        a_run_is_compared_packed_and_repeated(command, Venv(tmp_path / "bare", other_python(series)).python)
    extra = {"3.10": "lightning", "3.13": "submitit", "3.14": "transformers"}[series]
    assert f"nshenv[{extra}]" in run(venv.python, "-c", f"import nshenv.{extra}", status=1).stderr
