"""pydantic, the JSON schema and `validate` on the same records."""

import json
import os
import re
from datetime import timedelta
from unittest import mock

import jsonschema
import jsonschema_rs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, capture, cli, npm_install, run, write

SAMPLE = json.loads((DATA / "formats/record-1.json").read_text())


FULL, PLAIN = (json.loads(cli("schema", *flag).stdout) for flag in ([], ["--plain"]))
VALIDATORS = [jsonschema_rs.validator_for(schema, validate_formats=True) for schema in (FULL, PLAIN)]


def verdicts(fields):
    """Of pydantic, both schemas, `validate` and `validate --strict`."""
    text = json.dumps(fields)
    try:
        by_pydantic = EnvironmentConfig.model_validate_json(text, strict=True) is not None
    except pydantic.ValidationError:
        by_pydantic = False
    by_command = [
        cli("validate", *flag, "-", input=text, status=None).returncode == 0 for flag in ([], ["--strict"])
    ]
    return [by_pydantic, *(validator.is_valid(fields) for validator in VALIDATORS), *by_command]


def changed(path, value):
    fields = json.loads(json.dumps(SAMPLE))
    *above, name = path.split(".")
    parent = fields
    for step in above:
        parent = parent[int(step) if isinstance(parent, list) else step]
    parent[name] = value
    return fields


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_schema_is_of_draft_2020_12_and_describes_every_field(mode):
    schema = EnvironmentConfig.model_json_schema(mode=mode)
    assert jsonschema.validators.validator_for(schema) is jsonschema.Draft202012Validator
    jsonschema.Draft202012Validator.check_schema(schema)
    for model in (schema, *schema["$defs"].values()):
        assert all(field["description"] and field["x-kind"] for field in model["properties"].values())
    jsonschema.validate(json.loads(cli("capture").stdout), schema)


def test_the_schema_has_not_changed_unnoticed():
    """See "Adding a field" in docs/architecture.md."""
    assert json.loads((DATA / f"formats/schema-{capture().schema_version}.json").read_text()) == FULL
    assert (FULL["$id"], PLAIN["$id"]) == tuple(
        f"urn:nshenv:format-3:EnvironmentConfig{end}" for end in ("", ":plain")
    )


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("$schema", "environment.schema.json"),
        ("linux.uptime", "PT1H15S"),
        ("linux.uptime", "P1Y2DT0.5S"),
        ("git.commit_hash", "a" * 64),
    ],
)
def test_what_all_accept(path, value):
    assert verdicts(changed(path, value)) == [True] * 5


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("schema_version", 0),
        ("$schema", 5),
        ("x", 1),
        ("seed", "7"),
        ("captured_at", "yesterday"),
        ("linux.uptime", "an hour"),
        ("linux.uptime", 5),
        ("linux.load_avg", [1.0, 2.0]),
        ("hardware.gpu_count", -4),
        ("hardware.ram_total", -1),
        ("hardware.gpus.0.major", -9),
        ("python_packages.six.version", 1),
    ],
)
def test_what_all_reject(path, value):
    assert verdicts(changed(path, value)) == [False] * 5


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("hardware.gpu_count", 8, "hardware.gpu_count: it is 8, but gpus lists 1"),
        ("git.commit_hash", "not a hash", "git.commit_hash: it is not a commit's full id"),
        ("python_packages.tiny.git.changes_sha256", "x", "python_packages.tiny.git.changes_sha256"),
        ("launcher", {"rank": 9, "world_size": 2}, "launcher.rank: it is 9, but world_size is only 2"),
        ("slurm", {"num_nodes": -1}, "slurm.num_nodes: it is negative"),
        ("python_version", "banana", "python_version: it is not a version number"),
    ],
)
def test_what_cannot_be_true_loads_with_a_warning_and_only_strict_rejects_it(path, value, named):
    fields = changed(path, value)
    assert verdicts(fields) == [True] * 4 + [False]
    assert f"warning: {named}" in cli("validate", "-", input=json.dumps(fields)).stderr


def test_an_empty_object_is_an_empty_record_but_no_file_of_one():
    assert verdicts({}) == [True] * 3 + [False] * 2


def test_a_schema_key_is_accepted_within_a_root_too():
    class Root(pydantic.BaseModel):
        environment: EnvironmentConfig

    document = {"environment": changed("$schema", "a.json")}
    jsonschema.validate(document, Root.model_json_schema())
    assert Root.model_validate(document).environment == nshenv.load(DATA / "formats/record-1.json")


NUMBERS = """RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE SLURM_JOB_ID SLURM_PROCID SLURM_NTASKS SLURM_STEP_ID
SLURM_STEP_NUM_TASKS SLURM_JOB_NUM_NODES SLURM_NTASKS_PER_NODE SLURM_MEM_PER_NODE SLURM_JOB_NODELIST LSB_JOBID
LSB_DJOB_NUMPROC PBS_JOBID PBS_NP PL_GLOBAL_SEED TORCHELASTIC_RUN_ID OMP_NUM_THREADS"""
VALUES = st.integers(-2, 9).map(str) | st.sampled_from(["", "n[1-2]", "é", "\udcff", str(2**70)])


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.fixed_dictionaries({}, optional=dict.fromkeys(NUMBERS.split(), VALUES)),
    st.integers(-10, 10**8) | st.integers(1, 99).map(lambda hours: hours * 3600 + 15),
    st.sampled_from(["python_packages", "git", "hardware.gpus", "hardware.gpu_count"]),
)
def test_any_captured_record_passes_all(variables, uptime, skip):
    with mock.patch.dict(os.environ, variables):
        record = capture(strict=False, skip={skip, "python_packages.nshenv"})
    record.linux.uptime = timedelta(seconds=uptime)
    assert verdicts(record.model_dump(mode="json")) == [True] * 5


AJV = """
    const [schema, ...records] = process.argv.slice(2).map((file) => require(file));
    for (const Ajv of [require("ajv"), require("ajv/dist/2020")]) {
      const validate = require("ajv-formats")(new Ajv()).compile(schema);
      console.log(records.map((record) => validate(record)).join());
    }
"""


@pytest.mark.network
def test_the_plain_schema_compiles_in_ajv_and_judges_real_records(repo):
    damaged = {"count.json": changed("hardware.gpu_count", -1), "time.json": changed("captured_at", "noon")}
    write(repo, {name: json.dumps(fields) for name, fields in damaged.items()})
    write(
        repo,
        {"ajv.js": AJV, "schema.json": cli("schema", "--plain").stdout, "here.json": cli("capture").stdout},
    )
    files = [
        repo / "schema.json",
        repo / "here.json",
        DATA / "formats/record-1.json",
        *(repo / name for name in damaged),
    ]
    modules = npm_install("ajv@8", "ajv-formats@3").parent
    finished = run("node", "ajv.js", *files, env={"NODE_PATH": modules})
    assert (finished.stdout, finished.stderr) == ("true,true,false,false\n" * 2, "")


@pytest.mark.network
def test_the_plain_schema_gives_one_typescript_interface_per_model():
    node_tools = npm_install("json-schema-to-typescript@16", "typescript@5")
    write(".", {"schema.json": cli("schema", "--plain").stdout})
    types = run(node_tools / "json2ts", "--input", "schema.json").stdout
    assert sorted(re.findall(r"(?m)^export (\w+ \w+)", types)) == sorted(
        f"interface {name}" for name in nshenv.__all__ if name.endswith("Config")
    )
    assert "load_avg?: [number, number, number] | null;" in types
    untyped = re.findall(
        r"(?:(\w+)\?:[\s|]*\{\s*\[k: string\]: )?unknown[,;\[\]]", re.sub(r"(?s)/\*.*?\*/", "", types)
    )
    assert untyped == ["params", "arguments", "torch_switches", "steps"]  # These hold any JSON.
    use = f"""import type {{ EnvironmentConfig }} from "./types";
        const record: EnvironmentConfig = {cli("capture").stdout};
        export const count: number | null | undefined = record.hardware?.gpu_count;
        // @ts-expect-error
        record.seed = "seven";
    """
    write(".", {"types.ts": types, "use.ts": use})
    run(node_tools / "tsc", "--strict", "--noEmit", "use.ts")


def test_neither_form_of_the_schema_counts_as_code(repo):
    write(repo, {"full.json": cli("schema").stdout, "plain.json": cli("schema", "--plain").stdout})
    assert capture().git.changes_sha256 is None
