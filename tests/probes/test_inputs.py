import hashlib
import os
import shutil

import pytest

import nshenv
from support import capture, changed, cli, problems, write


def recorded(inputs, **options):
    return capture(inputs=inputs, skip=["python_packages", "hardware"], **options)


def test_files_and_folders_are_named_from_the_checkout_and_known_by_content(repo, tmp_path):
    write(repo, {"data/train.bin": "one", "data/a/b.txt": "two", "../outside.txt": "three"})
    os.symlink(tmp_path / "outside.txt", "linked.txt")
    os.symlink(repo / "data", "data/a/loop")
    os.chdir("data")
    inputs = recorded(["train.bin", ".", tmp_path / "outside.txt", "../linked.txt"]).inputs
    assert set(inputs) == {"data/train.bin", "data", str(tmp_path / "outside.txt"), "linked.txt"}
    assert (inputs["data/train.bin"].size, inputs["data/train.bin"].sha256) == (
        3,
        hashlib.sha256(b"one").hexdigest(),
    )
    assert (inputs["data"].file_count, inputs["data"].size, inputs["data"].is_exact) == (2, 6, True)
    shutil.copytree(repo / "data", repo / "copy", ignore=shutil.ignore_patterns("loop"))
    assert recorded(repo / "copy").inputs["copy"] == inputs["data"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda: write(".", {"data/a.txt": "ONE"}),
        lambda: os.rename("data/a.txt", "data/b.txt"),
        lambda: shutil.rmtree("data"),
    ],
)
def test_a_change_to_an_input_is_one_difference_also_from_here(repo, change):
    write(repo, {"data/a.txt": "one"})
    cli("capture", "--input", "data", "-o", "../run.json")
    nshenv.write_lock("../env.lock", capture(inputs="data"), include="inputs")
    assert not nshenv.diff("../run.json")
    nshenv.check("../env.lock")
    change()
    assert [item.path for item in nshenv.diff("../run.json", only="inputs").changes] == ["inputs.data.sha256"]
    with pytest.raises(nshenv.MismatchError, match=r"inputs\.data\.sha256"):
        nshenv.check("../env.lock")
    nshenv.check("../run.json")


def test_past_the_budget_a_file_is_known_by_samples_and_the_diff_says_so(repo):
    write(repo, {"data/huge.bin": b""})
    os.truncate("data/huge.bin", 50_000_000_000)
    first = recorded(["data/huge.bin", "data"])
    assert [(item.size, item.is_exact, item.sha256) for item in first.inputs.values()] == [
        (50_000_000_000, False, None)
    ] * 2
    same = nshenv.diff(first, recorded(["data/huge.bin", "data"]), only="inputs")
    assert not same and "inputs.data/huge.bin.sha256 (record 1)" in same.not_compared
    with open("data/huge.bin", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    assert set(changed(nshenv.diff(first, recorded(["data/huge.bin", "data"])))) == {
        "inputs.data/huge.bin.sample_sha256"
    }


def test_a_path_in_the_hugging_face_cache_is_known_by_repository_and_revision():
    model, data = "hub/models--lab--net.v2", "hub/datasets--lab--text"
    write(".", {f"{model}/snapshots/{'a' * 40}/config.json": "{}", f"{data}/refs/main": "b" * 40})
    inputs = recorded([f"{model}/snapshots/{'a' * 40}/config.json", data]).inputs
    assert {name: item.revision for name, item in inputs.items()} == {
        "hf://lab/net.v2": "a" * 40,
        "hf://datasets/lab/text": "b" * 40,
    }


def test_what_has_no_digest_is_said(caplog):
    os.mkfifo("pipe")
    record = recorded(["pipe", "s3://key:pa55word@bucket/data", "typo"], strict=False)
    assert set(problems(record)) == {"inputs.pipe", "inputs.s3://***@bucket/data"}
    assert record.inputs["typo"].type == "missing" and "The input typo does not exist" in caplog.text
