"""Credentials that are known by their form, and files that hold one.

The patterns are ours. detect-secrets, the Python library for this, brings `requests` into the environment
being recorded, takes longer to import than a capture takes, and knows neither Hugging Face's nor wandb's tokens.
"""

import os
import re
from collections.abc import Sequence

from .secret_names import holds_secret, is_surely_secret_name

# Each starts with a literal, which lets a search skip through megabytes.
_TOKEN_FORMS = {
    "hf_": r"[A-Za-z0-9]{20,}",
    "api_org_": r"[A-Za-z0-9]{20,}",
    "wandb_v1_": r"[\w-]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{16,}",
    "sk-": r"(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}",
    "sk_live_": r"[A-Za-z0-9]{20,}",
    "gsk_": r"[A-Za-z0-9]{40,}",
    "r8_": r"[A-Za-z0-9]{30,}",
    "nvapi-": r"[\w-]{40,}",
    "dapi": r"[0-9a-f]{32}",
    "xox": r"[abprs]-[\w-]{10,}",
    "AKIA": r"[A-Z0-9]{16}(?![A-Za-z0-9+/])",
    "ASIA": r"[A-Z0-9]{16}(?![A-Za-z0-9+/])",
    "AIza": r"[\w-]{35}",
    "ya29.": r"[\w-]{30,}",
    "pypi-AgE": r"[\w-]{20,}",
    "npm_": r"[A-Za-z0-9]{36}",
    "eyJ": r"[\w-]{8,2048}\.[\w-]{8,}\.[\w-]*",
    "-----BEGIN ": r"[A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/=\s\\:,-]{40,}",
}
KNOWN_TOKEN = re.compile(
    "|".join(
        rf"{re.escape(start)}(?<![A-Za-z0-9]{re.escape(start)}){rest}" for start, rest in _TOKEN_FORMS.items()
    )
)
WEBHOOK = re.compile(
    r"(hooks\.slack\.com/\w{1,16}/|/api/webhooks/(?=[0-9]{1,32}/)|\.office\.com/webhookb2/"
    r"|telegram\.org/bot(?=[0-9]{1,16}:))[\w/@:-]+"
)

_PASSWORD = re.compile(
    r"""(?:://|\s-u ["']?|\s--user[= ]["']?)[^\s/:@'"]{0,256}:([^\s/@'"]{6,256})(?:@[\w\[]|["']?\s)"""
)
_TELLING_WORD = re.compile(r"key|token|pass|secret|authorization|login")
_LONGEST_NAME = 128
_NAME_START = re.compile(r"[\w.-]*$")
_NAME = re.compile(r"[\w.-]{1,128}")
# What stands between a name and its literal: punctuation, a type, or the word for a default.
_FILLER = re.compile(
    r"""(?:[\s"'=:,()\[\]|>-]|\$\{(?:oc\.env:)?\w+[:,]
    |(?:str|SecretStr|Optional|None|type|default|value|key|token|Bearer|Basic|Field)(?=[\s=:,\[\](|])){1,80}""",
    re.VERBOSE,
)
_LITERAL = re.compile(r"""[^\s"',;()}\]]{8,512}(?![^\s"',;)}\]])""")
_ASSIGNS = re.compile(r"""["']?\]? *[=:] *["']?""")
_PLACEHOLDER = re.compile(
    r"(?i)[<>{}%*]|xxxx|\.\.\.|your|example|dummy|fake|change|placeholder|abc123|^[/~.$]"
)
_NAME_IN_CODE = re.compile(r"([a-z]+[_.])+[a-z0-9]+|([A-Z]+_)+[A-Z0-9]+")
_CHANGE_OF_CLASS = re.compile(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])")
_LONG_PASSPHRASE = 16
_LONGEST_CREDENTIAL = 8192
_CHUNK = 1 << 20


def _looks_chosen(value: str) -> bool:
    """Return whether a value is more than a number, a word, a variable's name or a placeholder."""
    is_mixed = any(char.isdigit() for char in value) and any(char.isalpha() for char in value)
    is_long = len(value) >= _LONG_PASSPHRASE and value.isalpha() and value.islower()
    return (is_mixed or is_long) and not _PLACEHOLDER.search(value) and not _NAME_IN_CODE.fullmatch(value)


def _looks_random(value: str) -> bool:
    return (
        len(value) >= _LONG_PASSPHRASE and len(_CHANGE_OF_CLASS.findall(value)) >= 4 and _looks_chosen(value)
    )


def _is_secret_setting(text: str, name: re.Match[str], needs_quotes: bool) -> bool:
    """Return whether a name in a file, such as `api_key`, is followed by a literal that is its value."""
    between = _FILLER.match(text, name.end())
    literal = _LITERAL.match(text, between.end()) if between else None
    if between is None or literal is None or (needs_quotes and not re.search(r"""["']|^=$""", between[0])):
        return False
    if is_surely_secret_name(name[0]) and holds_secret(name[0], literal[0]):
        is_assigned = _ASSIGNS.fullmatch(between[0]) and (between[0].endswith(("'", '"')) or not needs_quotes)
        return _looks_chosen(literal[0]) if is_assigned else _looks_random(literal[0])
    # Under other names, such as `sample_token`, random text is more often the id of something.
    return name[0].lstrip("-").rpartition(".")[2].lower() in ("token", "login") and _looks_random(literal[0])


def _has_secret_setting(text: str, needs_quotes: bool) -> bool:
    # Unlike `text.lower()`, this keeps each character at its index.
    lowered = text.encode("ascii", "replace").lower().decode()
    for word in _TELLING_WORD.finditer(lowered):
        before = _NAME_START.search(text, max(word.start() - _LONGEST_NAME, 0), word.start())
        name = _NAME.match(text, before.start() if before else word.start())
        if name and _is_secret_setting(text, name, needs_quotes):
            return True
    return False


def holds_credential(path: str, content: bytes, secrets: Sequence[str]) -> bool:
    """Return whether a file's content has a credential, or one of the process's own `secrets`."""
    # Without its zero bytes, UTF-16 reads as well as UTF-8.
    text = content.replace(b"\0", b"").decode(errors="replace")
    if any(secret in text for secret in secrets) or WEBHOOK.search(text):
        return True
    for token in KNOWN_TOKEN.finditer(text):
        is_function = text.startswith("(", token.end())
        if not is_function and not _PLACEHOLDER.search(token[0][:12]):
            return True
    if any(_looks_chosen(password) for password in _PASSWORD.findall(text)):
        return True
    return _has_secret_setting(text, needs_quotes=path.endswith((".py", ".pyi", ".js", ".ts")))


def file_holds_credential(path: str | os.PathLike[str], secrets: Sequence[str]) -> bool:
    """As `holds_credential`, for a file of any size. Libraries and arrays are not searched."""
    tail = b""
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            if not tail and b"\0\0\0" in chunk:
                return False
            if holds_credential(os.fspath(path), tail + chunk, secrets):
                return True
            tail = chunk[-_LONGEST_CREDENTIAL:]
    return False
