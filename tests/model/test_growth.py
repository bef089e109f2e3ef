"""A new field changes no old result, and a key with dots is one step of a path."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind
from nshenv._sections.table import FIELDS
from support import DATA, PROJECT, capture, changed, cli, run

OLD = DATA / "formats/record-1.json"
NEW_VARIABLES = ("ATEN_", "DNNL_", "NPY_", "ONEDNN_")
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


def test_every_field_that_format_1_lacked_is_marked_and_none_fails_a_lock_unasked():
    schema = json.loads((DATA / "formats/schema-1.json").read_text())
    first = set(paths_in(schema, schema))
    for template, leaf in templates_of(EnvironmentConfig).items():
        path = (
            template[:1] if template[0] == "environment_variables" else tuple(s for s in template if s != "*")
        )
        is_new_variable = path == ("environment_variables",) and template[1].startswith(NEW_VARIABLES)
        assert (leaf.since == 1) == (path in first and not is_new_variable), template
        assert leaf.since == 1 or not Selection().enforces(template, leaf.kind), template


def test_a_newer_field_is_no_difference_from_an_older_record():
    result = nshenv.diff(OLD, with_instructions("avx2"))
    assert (result.changes, result.not_compared) == ([], [])
    assert nshenv.diff(OLD, with_instructions("avx2"), include=NEW_FIELD).not_compared == [
        f"{NEW_FIELD} (record-1)"
    ]
    with pytest.raises(nshenv.NshenvError, match=f"does not hold {NEW_FIELD}"):
        nshenv.check(OLD, include="rounding")


def test_a_lock_names_the_format_of_its_record_and_enforces_nothing_later(caplog):
    nshenv.write_lock("env.lock", nshenv.load(OLD), include="rounding")
    assert json.loads(Path("env.lock").read_text())["record_format"] == 1
    assert f"no {NEW_FIELD}" in caplog.text
    nshenv.check("env.lock", with_instructions("avx2"))


def test_rounding_is_listed_and_in_the_headline_but_counts_only_if_included():
    nshenv.save(with_instructions("avx2"), "a.json")
    nshenv.save(with_instructions("avx2", "avx512f"), "b.json")
    output = cli("diff", "a.json", "b.json").stdout
    assert output.startswith("No significant differences between a and b, but 1 rounding difference.")
    assert f"rounding  {NEW_FIELD}" in output
    assert cli("diff", "a.json", "b.json", "--include", "rounding", status=1).stdout.startswith(
        "1 significant"
    )


@pytest.mark.parametrize(
    ("options", "fails"),
    [
        ({}, False),
        ({"only": "hardware"}, False),
        ({"include": "rounding"}, True),
        ({"include": NEW_FIELD}, True),
    ],
)
def test_a_new_kind_fails_a_lock_only_when_it_is_asked_for(options, fails):
    nshenv.write_lock("env.lock", with_instructions("avx2"), **options)
    for source, given in (("env.lock", {}), (with_instructions("avx2"), options)):
        try:
            nshenv.check(source, with_instructions("sse"), **given)
            violations = {}
        except nshenv.MismatchError as error:
            violations = changed(error.diff)
        assert violations == ({NEW_FIELD: [["avx2"], ["sse"]]} if fails else {})


@pytest.mark.slow
def test_a_requeue_onto_another_processor_warns(caplog):
    record = capture(base_dir="run")
    record.hardware.cpu_instruction_sets = ["other"]
    nshenv.save(record, "run/environment.json")
    with pytest.raises(nshenv.MismatchError, match="1 significant difference"):
        nshenv.record_run("run", on_drift="error", include="rounding")
    nshenv.record_run("run", on_drift="error")
    assert f"[rounding] {NEW_FIELD}" in caplog.text


def test_the_fingerprints_version_chooses_the_fields():
    first, second = with_instructions("avx2"), with_instructions("sse")
    assert first.fingerprint() == second.fingerprint() == nshenv.load(OLD).fingerprint()
    assert first.fingerprint(version=2) != second.fingerprint(version=2)
    with pytest.raises(nshenv.NshenvError, match="pass version=2"):
        first.fingerprint(only="hardware.cpu*")
    with pytest.raises(nshenv.NshenvError, match="from 1 to 2"):
        first.fingerprint(version=3)


@pytest.mark.slow
def test_adding_a_field_is_one_edit_in_one_file(tmp_path):
    source = shutil.copytree(PROJECT / "nshenv", tmp_path / "grown" / "nshenv")
    file, anchor = source / "_sections" / "hardware.py", "    cpu_count_physical:"
    field = """    lanes: Annotated[int | None, Kind.INPUTS, Since(3), ReadBy(lambda: 16)] = None
    \"""Number of lanes.\"""\n"""
    file.write_text(file.read_text().replace(anchor, field + anchor))

    def grown(*arguments):
        return run(sys.executable, "-m", "nshenv", *arguments, env={"PYTHONPATH": source.parent}).stdout

    cli("capture", "-o", "old.json")
    cli("lock", "old.lock", "--include", "inputs")
    assert json.loads(grown("capture"))["hardware"]["lanes"] == 16
    assert (
        json.loads(grown("diff", "old.json", "--format", "json"))["not_compared"][0] == "hardware.lanes (old)"
    )
    assert grown("check", "old.lock").startswith("No significant")
    grown("lock", "new.lock", "--include", "inputs")
    assert json.loads(Path("new.lock").read_text())["values"]["hardware.lanes"] == 16
    assert "Number of lanes." in grown("schema")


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
