import errno
import json
import os
import resource
from pathlib import Path

import pytest

import nshenv
from nshenv._system import files
from support import DATA, capture, cli, python, write

SAMPLE = DATA / "formats" / "record-1.json"
TEXT = SAMPLE.read_text()
FIELDS = json.loads(TEXT)


def test_a_record_of_format_1_opens_whole():
    nshenv.save(nshenv.load(SAMPLE), "again.json")
    assert json.loads(Path("again.json").read_text()) == FIELDS


def test_save_honours_the_umask_and_replaces_nothing_unless_asked():
    previous = os.umask(0o027)
    try:
        nshenv.save(record := capture(), "new/record.json")
    finally:
        os.umask(previous)
    assert Path("new/record.json").stat().st_mode & 0o777 == 0o640
    with pytest.raises(nshenv.NshenvError, match="already exists"):
        nshenv.save(nshenv.EnvironmentConfig.empty(), "new/record.json")
    assert nshenv.load("new/record.json") == record
    nshenv.save(nshenv.EnvironmentConfig.empty(), "new/record.json", overwrite=True)
    assert nshenv.load("new/record.json") == nshenv.EnvironmentConfig.empty()
    assert os.listdir("new") == ["record.json"]


def test_a_file_that_is_replaced_keeps_its_permissions_and_its_link():
    def fill(path):
        with files.writing(path, overwrite=True) as file:
            file.write(b"new")

    private = write(".", {"private": "old"}) / "private"
    private.chmod(0o600)
    os.symlink("private", "link")
    for replace in (fill, lambda path: files.write_atomically(path, b"new", overwrite=True)):
        private.write_text("old")
        replace(Path("link"))
        assert (private.read_text(), private.stat().st_mode & 0o777) == ("new", 0o600)
        assert sorted(os.listdir()) == ["link", "private"]


def test_save_on_a_file_system_without_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "link", refuse)
    nshenv.save(record := nshenv.load(SAMPLE), "record.json")
    with pytest.raises(nshenv.NshenvError, match="already exists"):
        nshenv.save(record, "record.json")
    assert nshenv.load("record.json") == record


@pytest.mark.parametrize(("handler", "status"), [("SIG_IGN", 1), ("SIG_DFL", -25)], ids=["failed", "killed"])
def test_a_save_that_dies_half_way_leaves_the_old_file_whole(handler, status):
    write(".", {"record.json": TEXT})
    code = f"""
        import nshenv, resource, signal
        record, save = nshenv.EnvironmentConfig.from_current_environment(), nshenv.save
        signal.signal(signal.SIGXFSZ, signal.{handler})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        save(record, "record.json", overwrite=True)
    """
    python(code, status=status)
    assert Path("record.json").read_text() == TEXT
    assert [path.name for path in Path().glob("*.json")] == ["record.json"]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        json.dumps({"$schema": "schema.json", **FIELDS}).encode(),
        json.dumps({"lr": 1, "hparams": {"environment": FIELDS}}).encode(),
        json.dumps({"environment": dict.fromkeys(FIELDS), "run": {"environment": FIELDS}}).encode(),
    ],
    ids=["BOM", "PowerShell", "UTF-16", "CR", "$schema", "nested", "beside an empty one"],
)
def test_other_spellings_load_alike(data):
    assert nshenv.load(write(".", {"a.json": data}) / "a.json") == nshenv.load(SAMPLE)


def test_a_newer_record_loads_its_known_fields_and_warns(caplog):
    newer = FIELDS | {"schema_version": 99, "tpu": {}, "git": FIELDS["git"] | {"tag": "v1"}}
    record = nshenv.load(write(".", {"a.json": json.dumps(newer)}) / "a.json")
    assert record.git == nshenv.load(SAMPLE).git
    assert "newer nshenv, which are left out: git.tag, tpu" in caplog.text


UNUSABLE = {
    "empty": b" \n",
    "truncated": TEXT[:500].encode(),
    "not JSON text": bytes(range(255, 0, -1)),
    "not JSON:": b"name: value",
    "100 levels": b"[" * 101 + b"]" * 101,
    "nested deeper": b'{"a":' * 1_000_000,
    "no environment record": b'{"model": {"name": "x"}, "seed": 1}',
    "holds no environment": b"[{}]",
    "schema_version": json.dumps(FIELDS | {"schema_version": "one"}).encode(),
    "environment.hardware.ram_total: Input": json.dumps(
        {"environment": FIELDS | {"hardware": {"ram_total": "x"}}}
    ).encode(),
    "git.typo: the record has no such field": json.dumps(FIELDS | {"git": {"typo": 1}}).encode(),
    "checkpoint is truncated or damaged": b"PK\x03\x04 and no more",
}


def within_1_gib():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


@pytest.mark.slow
@pytest.mark.parametrize("cause", [*UNUSABLE, "larger than the limit of 64 MiB", "No such file"])
def test_an_unusable_file_gets_one_message_that_names_it_and_the_cause(cause):
    if cause != "No such file":
        write(".", {"bad.json": UNUSABLE.get(cause, b"{")})
    if "larger" in cause:
        os.truncate("bad.json", 4 << 30)
    for command, status in (("show", 2), ("validate", 2 if cause == "No such file" else 1)):
        finished = cli(command, "bad.json", status=status, preexec_fn=within_1_gib)
        (line,) = finished.stderr.splitlines()
        assert line.startswith("nshenv: bad.json: ") and cause in line
        assert not finished.stdout


@pytest.mark.torch
def test_of_several_records_in_a_plain_checkpoint_the_one_called_environment_counts():
    import torch

    texts = [nshenv.EnvironmentConfig(schema_version=1, seed=seed).model_dump_json() for seed in range(3)]
    content = dict(zip(("pretraining", "environment", "other"), texts, strict=True))
    torch.save(content, "model.pt")
    assert nshenv.load("model.pt").seed == 1
    torch.save(content, "legacy.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(nshenv.NshenvError, match="legacy format"):
        nshenv.load("legacy.pt")


def test_the_sample_of_format_2_opens_whole():
    sample = DATA / "formats" / "record-2.json"
    assert json.loads(cli("show", sample, "--format", "json").stdout) == json.loads(sample.read_text())
    assert nshenv.load(sample).hardware.cpu_instruction_sets == ["avx", "avx2", "fma"]


def test_saving_a_newer_record_again_keeps_its_dropped_fields_unknown():
    packages = {name: package | {"signer": "x"} for name, package in FIELDS["python_packages"].items()}
    newer = FIELDS | {"schema_version": 99, "tpu": 1, "git": FIELDS["git"] | {"tag": "v1"}}
    write(".", {"a.json": json.dumps(newer | {"python_packages": packages})})
    nshenv.save(nshenv.load("a.json"), "b.json")
    saved = json.loads(Path("b.json").read_text())
    assert saved["schema_version"] == 99
    assert set(saved["not_recorded"]) - set(FIELDS["not_recorded"]) == {
        "git.tag",
        "python_packages.*.signer",
        "tpu",
    }


@pytest.mark.slow
def test_show_and_validate_take_standard_input():
    assert json.loads(cli("show", "-", "--format", "json", input=TEXT).stdout) == FIELDS
    assert cli("validate", "-", input=TEXT).stdout == "standard input: valid\n"
    assert cli("validate", "-", input="", status=1).stderr == "nshenv: standard input: it is empty\n"
    assert "name its file" in cli("show", "-", input="PK\x03\x04", status=2).stderr


def test_show_takes_a_runs_last_attempt_and_validate_takes_them_all():
    for seed in range(11):
        name = f"run/environment{f'_v{seed}' if seed else ''}.json"
        write(".", {name: json.dumps(FIELDS | {"seed": seed})})
    write("run", {"metrics.json": '{"loss": 1}\n{"loss": 0}', "config.json": '{"lr": 1}'})
    shown = cli("show", "run", "--format", "json")
    assert (json.loads(shown.stdout)["seed"], shown.stderr) == (
        10,
        "nshenv: run/environment_v10.json is the newest of 11\n",
    )
    assert cli("validate", "run").stdout.count(": valid\n") == 11
    write("run", {"environment_v3.json": TEXT[:100], "environment_v10.refused": ""})
    assert "environment_v3.json: the JSON ends early" in cli("validate", "run", status=1).stderr
    assert "was refused" in cli("show", "run").stderr


def test_in_a_folder_without_attempts_any_file_may_be_a_record():
    os.mkdir("nodes")
    for command in ("show", "validate"):
        assert "holds no record" in cli(command, "nodes", status=2).stderr
    later = FIELDS | {"captured_at": "2099-01-01T00:00:00Z", "seed": 99}
    write("nodes", {"a.json": json.dumps(later), "b.json": TEXT})
    assert json.loads(cli("show", "nodes", "--format", "json").stdout)["seed"] == 99
    write("nodes", {"c.json": TEXT[:100]})
    assert "c.json" in cli("validate", "nodes", status=1).stderr


@pytest.mark.torch
def test_a_checkpoint_without_checksums_is_read():
    import torch

    record = nshenv.EnvironmentConfig(schema_version=3, python_version="3.11.7", seed=7)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weights": torch.ones(3), "environment": record.model_dump_json()}, "text.pt")
        torch.save({"weights": torch.ones(3), "environment": record.model_dump(mode="json")}, "dict.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert nshenv.load("text.pt") == nshenv.load("dict.pt") == record
    torch.save({"environment": record.model_dump_json()}, "checked.pt")
    write(".", {"checked.pt": Path("checked.pt").read_bytes().replace(b"3.11.7", b"3.11.8")})
    with pytest.raises(nshenv.NshenvError, match="truncated or damaged"):
        nshenv.load("checked.pt")
