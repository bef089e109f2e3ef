"""Ways to pass a secret, and training arguments that only look like one.

The options' names are those of public scripts and tools: transformers, diffusers, TRL, vLLM, lm-evaluation-harness,
latent-diffusion, fairseq, Megatron-LM, NeMo, detectron2, wandb, mlflow and others. The split is model-labelled.
"""

import os
import random
import re
import shlex
import string

import pytest

from nshenv._secrets.redaction import redact, redact_arguments
from support import DATA, capture, git


def lines(name):
    return (DATA / "secrets" / name).read_text().splitlines()


def secrets_for(line):
    chance = random.Random(line)
    alphabets = ["0123456789abcdef", string.ascii_letters + string.digits]
    plain = ["7" + "".join(chance.choices(alphabet, k=chance.randrange(24, 48))) for alphabet in alphabets]
    # Only a value that has a name of its own, or is in no URL or shell line, may hold anything.
    is_whole_value = re.fullmatch(r"[\w .=+-]*SECRET", line) and not re.search(r"[a-z]_SECRET|-SECRET", line)
    return plain + ([f"{plain[1][:9]}&/+,#{plain[0][:9]}="] if is_whole_value else [])


def is_masked_copy(redacted, original):
    """Whether the text is the original, but for parts that a mask stands for."""
    return re.fullmatch(".+".join(map(re.escape, redacted.split("***"))), original, re.DOTALL)


def test_the_table_is_large():
    assert len(set(lines("secret.txt"))) >= 100 and len(set(lines("harmless.txt"))) >= 100


def test_no_secret_leaks_and_only_a_mask_changes_the_text():
    faults = []
    for line in lines("secret.txt"):
        for secret in secrets_for(line):
            arguments = [re.sub(r"SECRET(?!\w)(?!=)", secret, part) for part in shlex.split(line)]
            redacted = redact_arguments([*arguments, "--lr", "0.1"])
            leaks = any(secret[start : start + 6] in " ".join(redacted) for start in range(len(secret) - 5))
            if leaks or redacted[-2:] != ["--lr", "0.1"] or not all(map(is_masked_copy, redacted, arguments)):
                faults.append((line, redacted))
    assert faults == []


def test_harmless_arguments_stay_as_typed():
    table = [shlex.split(line) for line in lines("harmless.txt")]
    assert [redact_arguments(row) for row in table if redact_arguments(row) != row] == []
    assert [redact(shlex.join(row)) for row in table if redact(shlex.join(row)) != shlex.join(row)] == []


def test_the_values_of_the_processs_own_secret_variables_are_masked_wherever_they_appear(repo, monkeypatch):
    secret = "t0p/s3cret+value"
    os.environ.update(
        OPENAI_API_KEY_PROD=secret, DATABASE_URL="postgres://me:pa55w0rd9@db/x", DB_PASSWORD="postgres"
    )
    os.environ.update(NCCL_NOTE=f"uses {secret}", SLURM_JOB_ID="1", SLURM_JOB_NAME=secret)
    git(repo, "checkout", "-b", f"try-{secret}")
    monkeypatch.setattr(
        "sys.argv", ["train.py", secret, "-p", "pa55w0rd9", "x?k=t0p%2Fs3cret%2Bvalue", "postgres"]
    )
    record = capture(variables=["OPENAI_API_KEY_PROD"])
    assert record.argv[-5:] == ["***", "-p", "***", "x?k=***", "postgres"]
    assert (record.git.branch, record.environment_variables["NCCL_NOTE"]) == ("try-***", "uses ***")
    assert "s3cret" not in record.model_dump_json()


@pytest.mark.parametrize(
    "unit", ["token=", '"api_key": [', "a:", "://", "-u ", "wandb login ", "api_key='", "eyJ"]
)
def test_hostile_text_comes_back(unit):
    assert is_masked_copy(redact(unit * 20_000)[:50].rstrip("*") + "***", unit * 20_000)
