"""A new field changes no old result, and a key with dots is one step of a path."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind
from nshenv._sections.table import FIELDS
from support import DATA, PROJECT, Venv, changed, cli, run

OLD = DATA / "formats/record-1.json"
NEW_VARIABLES = ("ATEN_", "DNNL_", "NPY_", "ONEDNN_", "LANG", "LC_", "TZ")
NEW_FIELD = "hardware.cpu_instruction_sets"


def with_instructions(*names):
    record = nshenv.load(OLD)
    record.schema_version, record.hardware.cpu_instruction_sets = 2, list(names)
    return record


def paths_in(schema, model):
    for name, field in model["properties"].items():
        option = field["anyOf"][0]
        item = option.get("items") or option.get("additionalProperties") or option
        if "$ref" in item:
            inner = schema["$defs"][item["$ref"].rpartition("/")[2]]
            yield from ((name, *path) for path in paths_in(schema, inner))
        else:
            yield (name,)


def test_every_field_that_format_1_lacked_is_marked():
    schema = json.loads((DATA / "formats/schema-1.json").read_text())
    first = set(paths_in(schema, schema))
    for template, leaf in FIELDS.ours.items():
        path = (
            template[:1] if template[0] == "environment_variables" else tuple(s for s in template if s != "*")
        )
        is_new_variable = path == ("environment_variables",) and template[1].startswith(NEW_VARIABLES)
        assert (leaf.since == 1) == (path in first and not is_new_variable), template


def test_a_newer_field_is_no_difference_from_an_older_record():
    result = nshenv.diff(OLD, with_instructions("avx2"))
    assert (result.verdict, result.not_compared) == ("same", [f"{NEW_FIELD} (record-1)"])
    with pytest.raises(nshenv.NshenvError, match=f"does not hold {NEW_FIELD}"):
        nshenv.check(OLD, include=NEW_FIELD)


def test_a_lock_names_the_format_of_its_record_and_enforces_nothing_later(caplog):
    nshenv.write_lock("env.lock", nshenv.load(OLD), include="rounding")
    assert json.loads(Path("env.lock").read_text())["record_format"] == 1
    assert f"no {NEW_FIELD}" in caplog.text
    nshenv.check("env.lock", with_instructions("avx2"))


def test_rounding_counts_in_a_diff_and_in_a_fingerprint():
    first, second = with_instructions("avx2"), with_instructions("avx2", "avx512f")
    assert changed(nshenv.diff(first, second)) == {NEW_FIELD: [["avx2"], ["avx2", "avx512f"]]}
    assert first.fingerprint() != second.fingerprint()
    assert first.fingerprint(ignore="rounding") == second.fingerprint(ignore="rounding")


@pytest.mark.parametrize(
    ("options", "fails"),
    [
        ({}, False),
        ({"only": "hardware"}, True),
        ({"include": "rounding"}, True),
        ({"include": NEW_FIELD}, True),
    ],
)
def test_rounding_fails_a_lock_that_holds_it(options, fails):
    nshenv.write_lock("env.lock", with_instructions("avx2"), **options)
    for source, given in (("env.lock", {}), (with_instructions("avx2"), options)):
        try:
            nshenv.check(source, with_instructions("sse"), **given)
            violations = {}
        except nshenv.MismatchError as error:
            violations = changed(error.diff)
        assert violations == ({NEW_FIELD: [["avx2"], ["sse"]]} if fails else {})


NEW_FIELD_LINES = """
    prefix: Annotated[
        str | None, Kind.PYTHON, Since(4), Scope.INTERPRETER, Personal(), ReadBy(lambda: interpreter().prefix)
    ] = None
    \"""The interpreter's prefix.\"""
"""


@pytest.mark.slow
def test_a_new_field_is_one_edit_and_is_treated_as_its_markers_say(repo, tmp_path):
    source = shutil.copytree(PROJECT / "nshenv", tmp_path / "grown" / "nshenv")
    with open(source / "_sections" / "root.py", "a") as file:
        file.write(NEW_FIELD_LINES)

    def grown(*arguments, status=0):
        return run(
            sys.executable, "-m", "nshenv", *arguments, env={"PYTHONPATH": source.parent}, status=status
        ).stdout

    def as_json(*arguments, status=0):
        return json.loads(grown(*arguments, "--format", "json", status=status))

    first, second = (Venv(tmp_path / name) for name in ("first", "second"))
    for name, venv in (("a", first), ("b", second)):
        # Behind a shell, only the watch can tell which interpreter runs.
        grown("run", "-o", f"../runs/{name}", "--", "sh", "-c", f"{venv.python} train.py")
    prefixes = [str(first.folder), str(second.folder)]
    (change,) = as_json("diff", "../runs", "--only", "python", status=1)["changes"]
    assert (change["path"], change["kind"], change["values"]) == ("prefix", "python", prefixes)
    assert [row["prefix"] for row in as_json("ls", "../runs")] == prefixes

    grown("lock", "../new.lock", "--python", first.folder)
    (violation,) = as_json("check", "../new.lock", "--python", second.folder, status=1)["changes"]
    assert violation["values"] == prefixes

    grown("pack", "../runs/a", "-o", "../a.zip", "--anonymous")
    packed = as_json("show", "../a.zip")
    assert (packed["prefix"], "prefix" in packed["not_recorded"]) == (None, True)
    assert "The interpreter's prefix." in grown("schema")

    # What was stored before the field existed is judged as it was.
    cli("capture", "-o", "../old.json")
    assert as_json("diff", "../old.json", "--only", "python")["not_compared"] == ["prefix (old)"]
    cli("lock", "../old.lock", "--python", first.folder)
    grown("check", "../old.lock", "--python", second.folder)


def with_conda(version):
    packages = {name: {"version": version} for name in ("ruamel.yaml", "ruamel.yaml.clib")}
    return EnvironmentConfig(schema_version=2, python_version="3.11", conda={"packages": packages})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ignore": "conda.packages.ruamel.yaml"}, ["ruamel.yaml.clib"]),
        ({"only": "conda.packages.ruamel.yaml"}, ["ruamel.yaml"]),
        ({"only": "conda.packages.ruamel.yaml.clib.version"}, ["ruamel.yaml.clib"]),
        ({"only": "conda.packages.ruamel*"}, ["ruamel.yaml.clib", "ruamel.yaml"]),
    ],
)
def test_a_key_with_dots_is_one_step(options, expected):
    before, after = with_conda("1"), with_conda("2")
    paths = [f"conda.packages.{name}.version" for name in expected]
    assert list(changed(nshenv.diff(before, after, **options))) == paths
    nshenv.write_lock("env.lock", before, **options)
    with pytest.raises(nshenv.MismatchError) as error:
        nshenv.check("env.lock", after)
    assert [(change.path, change.kind) for change in error.value.diff.changes] == [
        (p, Kind.PACKAGES) for p in paths
    ]


def test_the_start_of_a_dotted_key_names_no_package_and_says_so(caplog):
    assert not nshenv.diff(with_conda("1"), with_conda("2"), only="conda.packages.ruamel")
    assert caplog.messages == ["No package is named ruamel, so there is nothing to compare for it"]


def test_a_packages_field_is_not_taken_for_a_package_with_dots():
    theirs = nshenv.load(DATA / "foreign/nshtrainer-environment.json")
    ours = EnvironmentConfig(schema_version=2, python_packages=theirs.python_packages)
    nshenv.check(ours, theirs, only="python_packages.*.version")
    theirs.python_packages["typing-extensions"].version = "0"
    with pytest.raises(nshenv.MismatchError) as error:
        nshenv.check(OLD, theirs, only="python_packages.*.version")
    assert "<suffix>" not in str(error.value)
