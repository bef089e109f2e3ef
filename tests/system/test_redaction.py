import pytest

from nshenv._secrets.redaction import redact, redact_address, redact_arguments


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:pw@host/x", "https://host/x"),
        ("HTTPS://token@host:8443/x", "HTTPS://host:8443/x"),
        ("https://:pw@host", "https://host"),
        ("https://user:p@ss@host/x", "https://host/x"),
        ("https://me@mail.example:pw@host/x", "https://host/x"),
        ("https://user:p/s#s?@host/x", "https://host/x"),
        ("git+https://user:pw@host/x.git@v1#egg=x", "git+https://host/x.git@v1#egg=x"),
        ("https://user:pw://@host/x", "https://host/x"),
        ("http://a:b@one/x,http://c:d@two/y", "http://one/x,http://two/y"),
        ("https://user:x@y/@host/x", "https://host/x"),
        ("pretrained=x,token=abc,dtype=bf16", "pretrained=x,token=***,dtype=bf16"),
        ("ssh://user:pw@host/x", "ssh://host/x"),
        ("user:pw@proxy:3128", "proxy:3128"),
        ("http://a:b@one,http://c:d@two", "http://one,http://two"),
        ("https://host/?next=https%3A%2F%2Fuser%3Apw%40inner", "https://host/?next=https%3A%2F%2Finner"),
        ("https://host/x?private_token=abc&ref=main", "https://host/x?private_token=***&ref=main"),
        ("https://host/x?X-Amz-Signature=abc", "https://host/x?X-Amz-Signature=***"),
        ("https://host/t/ab-12/channel", "https://host/t/***/channel"),
        ("python t.py --hub_token abc --lr 1", "python t.py --hub_token *** --lr 1"),
        ("HF_TOKEN=abc python t.py --password 'a b' x", "HF_TOKEN=*** python t.py --password *** x"),
        ('{"api_key": "abc", "lr": 1}', '{"api_key": ***, "lr": 1}'),
        ("https://discord.example/api/webhooks/1/abc-d x", "https://discord.example/api/webhooks/*** x"),
        ("https://hooks.slack.com/services/T0/B0/abc", "https://hooks.slack.com/services/***"),
        ("wandb_v1_" + "a" * 30, "***"),
        ("uses hf_" + "a" * 30, "uses ***"),
    ],
)
def test_an_address_loses_its_credentials_and_other_text_shows_a_mask(text, expected):
    assert redact_address(text) == expected
    assert "***" in redact(text) and redact(text).replace("***@", "").replace("***%40", "") == expected


@pytest.mark.parametrize(
    "text",
    [
        "git@host:x",
        "ssh://git@host:22/x",
        "git+https://host/x.git@v1",
        "git+https://host:8443/x.git@v1",
        "https://[::1]:8443/x.git@v1",
        "docker://registry/image:tag@sha256:abc",
        "/usr/bin:/opt/python@3.11/bin",
        "Test <test@example.invalid>",
        "max_split_size_mb:128,expandable_segments:True",
        "Fix the token count",
        "abfss://container@account.example.invalid/x",
        "sk-learn-baseline-experiment-0001",
    ],
)
def test_harmless_text_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "name",
    [
        "--hub_token",
        "--api-key",
        "--hfToken",
        "-password",
        "--wandb.key",
        "--client-secret",
        "--token",
        "--apikey",
        "WANDB.API_KEY",
        "model.hf_token",
        "api_key",
        "db.password",
    ],
)
def test_a_secret_option_keeps_its_name_and_loses_its_value(name):
    assert redact_arguments([name, "a b", f"{name}=a b", "x"]) == [name, "***", f"{name}=***", "x"]


def test_harmless_options_stay():
    arguments = ["--max_tokens", "5", "--tokenizer", "gpt2", "--eos_token=</s>", "--token_file", "t.txt"]
    arguments += ["--label_key", "y", "--use_auth_token", "--lr", "3", "+model.keep=1"]
    arguments += ["--placeholder_token", "<cat>", "server.key", "out.txt", "MODEL.MAX_TOKENS", "5"]
    arguments += [
        "-m",
        "tools.eval_pass",
        "attn.in_key",
        "MODEL.DIST_TOKEN",
        "/srv/api/webhooks/train/x.jsonl",
    ]
    assert redact_arguments(arguments) == arguments


def test_the_other_ways_to_pass_a_secret():
    arguments = "--access_tokens e --api_keys a b --user me:pw WANDB_API_KEY c --token d file"
    assert (
        " ".join(redact_arguments(arguments.split()))
        == "--access_tokens *** --api_keys *** *** --user me:*** WANDB_API_KEY *** --token *** file"
    )
