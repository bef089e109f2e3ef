"""Credentials in the files that would enter a patch or a snapshot."""

import json
import math
import os
import random
import re
import stat
import string

import pytest

import nshenv
from nshenv._code.secret_check import Candidate, held_back
from support import capture, everything_in, tree, write

SECRET = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=34))
PRIVATE_KEY = f"-----BEGIN PRIVATE {'KEY'}-----\n{SECRET * 4}\n-----END PRIVATE KEY-----\n"
WITH_CREDENTIALS = {
    "my-project-4f2a9c1b7d3e.json": json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}),
    "env.sh": f"export HF=hf_{SECRET}\n",
    "env.ps1": f'$env:WANDB_API_KEY = "{SECRET}"\r\n'.encode("utf-16"),
    "job.sbatch": f"export WANDB_API_KEY={SECRET}\n",
    "conf/db.yaml": f"db:\n  url: postgres://lab:{SECRET}@db.example.invalid/runs\n",
    "conf/service.toml": f'password = "{SECRET}"\n',
    "client.py": f'os.environ["OPENAI_API_KEY"] = "{SECRET}"\n',
    "notes.yaml": f"pasted: own{SECRET[::-1]}\n",
}


def holds_credential(name, text):
    return held_back([Candidate(name, text.encode())], math.inf) == [name]


def test_untracked_files_with_credentials_are_left_out_and_named_but_still_count(repo, caplog):
    os.environ["LAB_TOKEN"] = f"own{SECRET[::-1]}"
    write(repo, WITH_CREDENTIALS | {"train.py": "edited", "new.py": "new"})
    record = nshenv.record_run("../run")
    of_patch = caplog.text
    caplog.clear()
    nshenv.CodeSnapshot("../frozen")
    result = nshenv.restore("../run/environment.json", "../again", code_only=True)
    for messages in (of_patch, caplog.text, "\n".join(result.notes)):
        assert f"(`pack --input` takes one): {min(WITH_CREDENTIALS)}" in messages
        assert all(name in messages for name in WITH_CREDENTIALS) and "Too large" not in messages
    written = "".join(everything_in("../run", "../frozen/.nshenv")).replace("\0", "")
    assert SECRET not in written and SECRET[::-1] not in written
    assert set(tree(result.code)) == {"train.py", "new.py"}
    assert not result.matches
    write(repo, {"client.py": WITH_CREDENTIALS["client.py"] + "lr = 2"})
    assert capture().git.changes_sha256 != record.git.changes_sha256


def test_a_token_is_found_far_into_a_file_and_across_two_of_its_pieces():
    assert holds_credential("large.json", " " * ((3 << 20) - 10) + f"hf_{SECRET}")


def test_a_variable_that_holds_a_placeholder_holds_no_code_back():
    os.environ["OPENAI_API_KEY"] = "dummy-key"
    assert not holds_credential("serve.py", 'OpenAI(api_key="dummy-key")')


def test_hydras_run_folders_are_output(repo):
    overrides = {
        f"{folder}/.hydra/overrides.yaml": f"- key={SECRET}" for folder in ("logs/x", ".", "sweep/0")
    }
    write(repo, overrides | {"logs/x/result.json": "1", "sweep/multirun.yaml": SECRET})
    assert nshenv.record_run("../run").git.changes_sha256 is None
    assert set(tree(nshenv.CodeSnapshot("../frozen"))) == {"train.py"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'api_key = os.environ["OPENAI_API_KEY"]'),
        ("a.py", "password = settings.password2"),
        ("a.py", 'client = OpenAI(api_key="EMPTY", base_url="http://localhost:8000/v1")'),
        ("a.py", 'eos_token = "<|endoftext|>"; cond_stage_key = "caption_2017"'),
        ("a.py", 'API_KEY_NAME = "OPENAI_API_KEY_2"; url = f"https://{user}:{password}@host/x"'),
        ("a.py", "hf_" + "x" * 34),
        ("a.py", 'OpenAI(api_key="token-abc123")\ndef hf_convertCheckpointToSafetensorsFormat(): pass'),
        (
            "a.py",
            f'load(token=args.token, revision="{"3f" * 20}"); add_argument("--api_key", help="see2 docs")',
        ),
        ("a.yaml", f"secret_key: 15485863\nsample_token: {'3f' * 16}\napi_key:\nmodel: gpt-4o-2024-08-06"),
        ("a.sh", "export HF_TOKEN=$(cat ~/.token)\nexport WANDB_API_KEY=${WANDB_API_KEY:-}"),
        ("a.sh", "export WANDB_API_KEY=your_key_here_123"),
        ("a.yaml", "api_key: ${oc.env:WANDB_API_KEY}\npassword: null\nsecret: ???"),
        ("a.yaml", "credentials: /home/lab/keys/gcs-2024.json\nurl: postgres://postgres:postgres@db/x"),
        ("a.py", 'if line.startswith("-----BEGIN PRIVATE KEY-----"): skip()'),
    ],
)
def test_files_that_only_speak_of_credentials_are_code(name, text):
    assert not holds_credential(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'api_key: str | None = "S"'),
        ("a.py", 'add_argument("--api_key", type=str, default="S")'),
        ("a.py", 'os.environ.setdefault("WANDB_API_KEY", "S")'),
        ("a.py", 'wandb.login(key="S")'),
        ("a.py", 'API_KEYS = [\n    "S",\n]'),
        ("a.py", '{"Authorization": "Bearer S"}'),
        ("a.py", 'get("https://example.invalid/y?token=S")'),
        ("a.py", 'password = "Tr0ub4dor&3$x"'),
        ("a.sh", "python train.py --api_key S"),
        ("a.sh", "export WANDB_API_KEY=${WANDB_API_KEY:-S}"),
        ("a.sh", "wandb login S"),
        ("a.sh", "curl -u me:S https://example.invalid"),
        ("a.toml", 'token = "S"'),
        ("a.ini", "password = S"),
        ("Dockerfile", "ENV WANDB_API_KEY S"),
        ("a.yaml", "password: correcthorsebattery"),
        ("a.yaml", "api_key: >-\n  S"),
        ("a.yaml", "api_key: ${oc.env:KEY,S}"),
        ("a.yaml", "- name: WANDB_API_KEY\n  value: S"),
    ],
)
def test_the_ways_in_which_files_hold_a_credential(name, text):
    assert holds_credential(name, re.sub(r"\bS\b", "Zq7vK2mXp9Lw4Rt8", text))


@pytest.mark.parametrize(("closed", "mode"), [("private/a.py", 0o600), ("private", 0o700), (None, None)])
def test_a_patch_is_readable_by_nobody_who_cannot_read_what_it_holds(repo, closed, mode):
    write(repo, {"train.py": "edited", "private/a.py": "mine"})
    repo.chmod(0o755)
    if closed:
        os.chmod(closed, mode)
    before = os.umask(0o022)
    try:
        nshenv.record_run("../run")
        snapshot = nshenv.CodeSnapshot("../frozen").path
    finally:
        os.umask(before)
    for patch in ("../run/environment.patch", snapshot / ".nshenv/changes.patch"):
        assert stat.S_IMODE(os.stat(patch).st_mode) == (0o600 if closed else 0o644)
    assert not closed or stat.S_IMODE(os.stat(snapshot / closed).st_mode) == mode
