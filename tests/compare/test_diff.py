import hashlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import nshenv
from nshenv import EnvironmentConfig
from support import UV, Venv, capture, changed, cli, commit, other_python, pyproject, run, write


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "venv").add("thing", "1.0")


@pytest.mark.torch
def test_one_environment_is_the_same_however_it_is_captured(repo, tmp_path):
    script = """
        import lightning, setuptools, torch, nshenv
        nshenv.save(nshenv.EnvironmentConfig.from_current_environment(strict=True), "inside.json")
        nshenv.check("project/env.lock")
    """
    write(repo, {"train.py": script, "setup.py": "", "left.egg-info/PKG-INFO": "Name: left\nVersion: 1\n"})
    cli("capture", "-o", "first.json")
    cli("lock", "env.lock", "--include", "code,numerics")
    run(sys.executable, repo / "train.py", cwd=tmp_path)
    assert cli("diff", "first.json", "../inside.json").stdout.startswith("No significant differences")
    run(sys.executable, "-m", "nshenv", "diff", "../first.json", cwd=write(repo / "deep", {"x.csv": ""}))


@pytest.mark.slow
def test_a_package_upgraded_downgraded_added_or_removed(venv):
    first = venv.capture()
    second = venv.add("thing", "1.10").capture()
    third = venv.add("other", "2.0").capture()
    run(UV, "pip", "uninstall", "--python", venv.python, "thing")
    pairs = [(first, second), (second, first), (second, third), (third, venv.capture())]
    assert [[(c.path, c.values, c.action) for c in nshenv.diff(*pair).changes] for pair in pairs] == [
        [("python_packages.thing.version", ["1.0", "1.10"], "upgraded")],
        [("python_packages.thing.version", ["1.10", "1.0"], "downgraded")],
        [("python_packages.other.version", [None, "2.0"], "added")],
        [("python_packages.thing.version", ["1.10", None], "removed")],
    ]


def test_cpu_against_cuda_build(venv):
    (change,) = nshenv.diff(
        venv.add("torch", "2.4.0+cpu").capture(), venv.add("torch", "2.4.0+cu121").capture()
    ).changes
    assert (change.path, change.values, change.action) == (
        "python_packages.torch.version", ["2.4.0+cpu", "2.4.0+cu121"], "changed",
    )  # fmt: skip


@pytest.mark.network
def test_the_same_version_from_another_commit_and_an_edit_in_an_editable_dependency(venv, tmp_path):
    library = tmp_path / "library"
    commits = [
        commit(library, {"pyproject.toml": pyproject("library", "flit_core"), "library.py": text})
        for text in "12"
    ]
    records = [venv.install(f"git+file://{library}@{at}").capture() for at in commits]
    assert changed(nshenv.diff(*records)) == {"python_packages.library.commit": commits}
    before = venv.install("-e", library).capture()
    write(library, {"library.py": "3"})
    assert list(changed(nshenv.diff(before, venv.capture()))) == [
        "python_packages.library.git.changes_sha256"
    ]


def test_two_uncommitted_edits_on_one_commit(repo):
    first, second = (capture(git_root=write(repo, {"train.py": text})) for text in "ab")
    assert list(changed(nshenv.diff(first, second))) == ["git.changes_sha256"]


@pytest.mark.slow
def test_another_python():
    old, new = (Venv(series, other_python(series)).capture() for series in ("3.10", "3.13"))
    ((path, values),) = changed(nshenv.diff(old, new)).items()
    assert (path, [value[:5] for value in values]) == ("python_version", ["3.10.", "3.13."])


@pytest.mark.torch
def test_a_tf32_switch():
    import torch

    before = capture()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        after = capture()
    assert changed(nshenv.diff(before, after)) == {"torch.cudnn_allow_tf32": [True, False]}


def test_absent_against_present_is_a_change_and_unknown_is_not():
    seeded = EnvironmentConfig(
        seed=0, environment_variables={"CUBLAS_WORKSPACE_CONFIG": ":16:8", "PATH": "/"}
    )
    assert set(changed(nshenv.diff(EnvironmentConfig(), seeded))) == {
        "seed",
        "environment_variables.CUBLAS_WORKSPACE_CONFIG",
    }
    unknown = EnvironmentConfig(not_recorded=["environment_variables"], problems=[{"field": "seed"}])
    result = nshenv.diff(unknown, seeded)
    assert (result.changes, result.verdict) == ([], "unknown")
    assert result.not_compared == ["seed (record 1)", "environment_variables (record 1)"]


def test_only_ignore_and_volatile():
    first = EnvironmentConfig(
        seed=1, cwd="/a", linux={"boot_time": 1}, python_packages={"a-b": {"version": "1"}}
    )

    def paths(**options):
        return [change.path for change in nshenv.diff(first, EnvironmentConfig(), **options).changes]

    assert paths() == ["python_packages.a-b.version", "seed", "cwd"]
    assert paths(only="numerics") == paths(ignore=["python_packages.A_B", "context"]) == ["seed"]
    assert paths(only="python_packages.a*") == ["python_packages.a-b.version"]
    assert paths(volatile=True)[-1] == "linux.boot_time"
    with pytest.raises(nshenv.NshenvError, match="did you mean packages"):
        paths(only="pakages")


@pytest.mark.slow
def test_among_many_the_odd_ones_stand_out():
    for number in range(64):
        cuda = {"driver_version": "550" if number in (17, 40) else "580"}
        record = EnvironmentConfig(linux={"hostname": f"node{number}"}, hardware={"cuda": cuda})
        nshenv.save(record, f"nodes/node{number}.json")
    write("nodes", {"metrics.json": "{}"})
    assert "hardware.cuda.driver_version: 62 nodes: 580; node17, node40: 550" in str(nshenv.diff("nodes"))
    assert len(cli("diff", "nodes", status=1).stdout.splitlines()) < 15
    (change,) = json.loads(cli("diff", "nodes", "--format=json", "--only=accelerator", status=1).stdout)[
        "changes"
    ]
    assert (change["kind"], change["values"][16:18]) == ("accelerator", ["580", "550"])
    write("nodes", {"node3.json": "{"})
    assert "node3.json" in cli("diff", "nodes", status=2).stderr


def test_the_fingerprint_has_its_documented_form_and_ignores_paths_host_and_job():
    record = EnvironmentConfig(python_version="3.11.7 (main)", seed=1, cwd="/a", slurm={"job_id": "1"})
    assert record.fingerprint() == hashlib.sha256(b'{"python_version":"3.11.7","seed":1}').hexdigest()
    assert record.fingerprint(only="numerics") == hashlib.sha256(b'{"seed":1}').hexdigest()


def some(**fields):
    return st.none() | st.fixed_dictionaries({}, optional=fields)


WORD = st.none() | st.sampled_from(["1", "1.0", "", "é"])
RECORDS = st.fixed_dictionaries(
    {},
    optional={
        "python_version": st.sampled_from(["3.11.7 (a)", "3.11.7 (b)", "3.12.0"]),
        "cwd": st.sampled_from(["/a", "/b"]),
        "seed": st.integers(0, 1),
        "git": some(commit_hash=WORD, branch=WORD, submodules=some(a=st.just("1"))),
        "python_packages": some(
            a=st.fixed_dictionaries({"version": WORD}, optional={"git": some(commit_hash=WORD)})
        ),
        "hardware": some(gpus=st.lists(st.fixed_dictionaries({"name": WORD, "uuid": WORD}), max_size=2)),
        "environment_variables": some(PATH=st.just("/"), MKL_CBWR=st.sampled_from(["", "AVX2"])),
    },
).map(EnvironmentConfig.model_validate)


@pytest.mark.slow
@given(RECORDS)
def test_a_record_never_differs_from_itself_or_its_saved_copy(record):
    nshenv.save(record, "copy.json", overwrite=True)
    assert not nshenv.diff(record, record, volatile=True).changes
    assert not nshenv.diff(record, "copy.json", volatile=True).changes


@pytest.mark.slow
@given(RECORDS, RECORDS)
def test_swapping_sides_swaps_the_values(first, second):
    forward, backward = nshenv.diff(first, second).changes, nshenv.diff(second, first).changes
    assert [(c.path, c.values) for c in forward] == [(c.path, c.values[::-1]) for c in backward]


HOSTILE = "\x1b[31m\x9b[bold]a[/bold]|b\n# c\r<b>`d`**e**\\|\u202e"


@pytest.mark.parametrize("format", ["table", "markdown", "json"])
@pytest.mark.parametrize("command", [["show", "--all"], ["show"], ["diff", "plain.json"], ["check"]])
def test_hostile_values_show_as_text(command, format):
    fields = {"python_implementation": HOSTILE, "python_packages": {HOSTILE: {"version": HOSTILE}}}
    nshenv.save(EnvironmentConfig(**fields, problems=[{"field": "cwd", "message": HOSTILE}]), "hostile.json")
    nshenv.save(EnvironmentConfig(python_implementation="CPython"), "plain.json")
    output = cli(*command, "hostile.json", "--format", format, status=int(command[0] != "show")).stdout
    assert output.replace("\n", "").isprintable()
    spelled = ascii(HOSTILE)[1:-1].replace("\\\\", "\\")
    if format == "json":
        assert json.dumps(HOSTILE) in json.dumps(json.loads(output))
    elif format == "table":
        assert spelled in output
    else:
        tokens = MarkdownIt().enable("table").parse(output)
        pieces = [child for token in tokens for child in token.children or ()]
        assert {piece.type for piece in pieces} == {"text"}
        assert any(spelled in piece.content for piece in pieces)
        assert not any(token.type == "heading_open" for token in tokens)


def test_a_skipped_section_is_named_and_conda_packages_read_like_others():
    conda = {"packages": {"a.b": {"version": "1", "build": "0", "channel": "main"}}}
    result = nshenv.diff(EnvironmentConfig(not_recorded=["python_packages"]), EnvironmentConfig(conda=conda))
    assert result.not_compared == ["python_packages (record 1)"]
    assert [change.path for change in result.changes] == [
        "conda.packages.a.b.build",
        "conda.packages.a.b.version",
    ]
