import json
import os
import pickle
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig
from nshenv._compare.check import Expectation
from nshenv._compare.lock import make_lock
from nshenv._storage.run import Run
from support import DATA, Venv, capture, changed, cli, dist_info, fake_git, write

SAMPLE = DATA / "formats" / "record-1.json"


def violations(lock, record, **options):
    with pytest.raises(nshenv.NshenvError) as caught:
        nshenv.check(lock, record, **options)
    return caught.value.diff


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_sample_lock_holds_for_its_record_and_for_later_ones(version):
    for later in range(version, 4):
        record = Run.open(DATA / f"formats/record-{later}.json")
        assert (
            Expectation.open(DATA / f"formats/lock-{version}.json").violations(record.facts).verdict == "same"
        )


def test_the_present_lock_is_written_as_its_sample_is():
    lock = make_lock(Run.open(DATA / "formats/record-3.json"), include="code,inputs,rounding")
    assert lock.to_bytes() == (DATA / "formats/lock-3.json").read_bytes()


@pytest.mark.slow
def test_a_rebuilt_virtualenv_gives_the_same_bytes_and_every_violation_is_reported(tmp_path):
    first, second = (Venv(tmp_path / name).add("a", "1.0").add("b", "1.0") for name in ("first", "second"))
    cli("lock", "first.lock", "--python", first.folder)
    cli("lock", "second.lock", "--python", second.python)
    assert Path("first.lock").read_bytes() == Path("second.lock").read_bytes()
    cli("check", "first.lock", "--python", second.python)
    second.add("a", "2.0").add("ipython", "9.0")
    report = json.loads(
        cli("check", "first.lock", "--python", second.python, "--format", "json", status=1).stdout
    )
    assert [(change["path"], change["values"]) for change in report["changes"]] == [
        ("python_packages.a.version", ["1.0", "2.0"]),
        ("python_packages.ipython.version", [None, "9.0"]),
    ]
    cli(
        "check",
        "first.lock",
        "--python",
        second.python,
        "--ignore",
        "python_packages.a,python_packages.IPython",
    )


def test_a_lock_is_replaced_only_by_force():
    write(".", {"env.lock": "mine"})
    assert "--force" in cli("lock", "env.lock", status=2).stderr
    assert Path("env.lock").read_text() == "mine"
    cli("lock", "env.lock", "--force")
    write(".", {"env.lock": Path("env.lock").read_bytes().replace(b"\n", b"\r\n")})
    cli("check", "env.lock")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"CPython"', '"PyPy"', "edited"),
        ('"ignore": []', '"ignore": ["packages"]', "edited"),
        ('"schema_version": 3', '"schema_version": 4', "newer"),
        ('"kind": "nshenv_lock",', "", "no environment record"),
        ("}\n", "", "JSON"),
    ],
)
def test_an_edited_newer_or_damaged_lock_is_refused(old, new, cause):
    nshenv.write_lock("env.lock")
    write(".", {"env.lock": Path("env.lock").read_text().replace(old, new)})
    assert cause in cli("check", "env.lock", status=2).stderr


def test_a_missing_lock_and_a_check_that_could_not_fail_are_errors():
    assert "No such file" in cli("check", "env.lock", status=2).stderr
    nshenv.write_lock("env.lock")
    assert "does not enforce code" in cli("check", "env.lock", "--only", "code", status=2).stderr
    assert "nothing to check" in cli("check", "env.lock", "--only", "python_packages.troch", status=2).stderr
    assert "nothing to lock" in cli("lock", "other.lock", "--only", "seed", status=2).stderr
    assert "no significant field" in cli("lock", "other.lock", "--include", "linux.hostname", status=2).stderr
    with pytest.raises(nshenv.NshenvError, match="nothing to check"):
        nshenv.check(EnvironmentConfig.empty())


def test_a_login_nodes_lock_serves_on_a_gpu_node():
    gpu_node, login = nshenv.load(SAMPLE), nshenv.load(SAMPLE)
    login.hardware.gpus, login.hardware.gpu_count = [], 0
    nshenv.write_lock("all.lock", login)
    nshenv.write_lock("login.lock", login, ignore="accelerator")
    assert changed(violations("all.lock", gpu_node))["hardware.gpu_count"] == [0, 1]
    nshenv.check("all.lock", gpu_node, ignore="accelerator")
    nshenv.check("login.lock", gpu_node)


@pytest.mark.slow
def test_code_is_locked_on_request_and_a_record_serves_as_a_lock(repo):
    nshenv.write_lock("../default.lock")
    nshenv.write_lock("../code.lock", include="code")
    nshenv.save(capture(), "../record.json")
    write(repo, {"train.py": "edited"})
    nshenv.check("../default.lock")
    nshenv.check("../record.json")
    assert list(changed(violations("../code.lock", None))) == ["git.changes_sha256"]
    assert list(changed(violations("../record.json", None, only="code"))) == ["git.changes_sha256"]


def test_what_cannot_be_read_is_unverifiable_even_where_the_lock_expects_nothing(repo, tmp_path):
    venv = Venv(tmp_path / "venv")
    info = dist_info(venv.site, "thing", "1.0")
    nshenv.write_lock("../env.lock", venv.capture(), include="code")
    (info / "METADATA").unlink()
    fake_git(tmp_path / "bin", 'case "$*" in *" status "*) exit 3;; esac')
    record = venv.capture(strict=False, skip="linux.libc")
    assert {
        change.path: change.action for change in violations("../env.lock", record).changes
    } == dict.fromkeys(["python_packages.thing.version", "linux.libc", "git.changes_sha256"], "unverifiable")
    assert "unverifiable" in cli("check", "../env.lock", "--python", venv.python, status=1).stdout
    with pytest.raises(nshenv.NshenvError, match=r"--ignore python_packages\.thing"):
        nshenv.write_lock("../new.lock", record)
    assert not os.path.exists("../new.lock")


def test_a_pattern_is_enforced_when_its_whole_section_cannot_be_read():
    locked = EnvironmentConfig(python_version="3.11.7", python_packages={})
    nshenv.write_lock("env.lock", locked, only=["python", "python_packages.nvidia-*"])
    failed = EnvironmentConfig(
        python_version="3.11.7", problems=[{"field": "python_packages", "message": "no"}]
    )
    assert [change.action for change in violations("env.lock", failed).changes] == ["unverifiable"]


def test_a_record_that_lacks_what_was_asked_for_does_not_pass(repo, tmp_path):
    skipped = capture(skip=["git", "hardware"])
    nshenv.check(skipped)
    nshenv.check(skipped, only="packages")
    with pytest.raises(nshenv.NshenvError, match="does not hold git,"):
        nshenv.check(skipped, include="code")
    fake_git(tmp_path / "bin", 'case "$*" in *" status "*) exit 3;; esac')
    nshenv.save(capture(strict=False), "../failed.json")
    assert "git.changes_sha256" in cli("check", "../failed.json", "--only", "code", status=2).stderr
    cli("check", "../failed.json", "--only", "git.commit_hash")


def test_a_chosen_package_that_is_not_there_is_mentioned():
    only = ["--only", "python_packages.pytest,python_packages.troch"]
    for command in (["lock", "env.lock"], ["diff", SAMPLE]):
        (line,) = cli(*command, *only, status=None).stderr.splitlines()
        assert "No package is named troch" in line


def test_any_error_of_a_check_has_diff_and_a_mismatch_keeps_it_through_pickle():
    with pytest.raises(nshenv.NshenvError) as missing:
        nshenv.check("missing.lock")
    assert (missing.value.diff, isinstance(missing.value, nshenv.MismatchError)) == (None, False)
    with pytest.raises(nshenv.MismatchError) as mismatch:
        nshenv.check(DATA / "formats/lock-1.json")
    assert pickle.loads(pickle.dumps(mismatch.value)).diff.changes == mismatch.value.diff.changes != []
