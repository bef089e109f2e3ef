"""Credentials that are known by their form, and files that hold one.

The patterns are ours. detect-secrets, the Python library for this, brings `requests` into the environment
being recorded, takes longer to import than a capture takes, and knows neither Hugging Face's nor wandb's tokens.
"""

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
    r"(hooks\.slack\.com/\w{1,16}/|/api/webhooks/(?=[0-9]{1,32}/)|\.office\.com/webhookb2/)[\w/@-]+"
)

_URL_PASSWORD = re.compile(r"://[^\s/:@'\"]{0,256}:([^\s/@'\"]{6,256})@[\w\[]")
_TELLING_WORD = re.compile(r"key|token|pass|secret")
_LONGEST_NAME = 128
_NAME_START = re.compile(r"[\w.-]*$")
_SETTING = re.compile(r"""([\w.-]{1,128})["']?\]? *[=:] *(["']?)([^\s"',;()]{8,512})\2(?![^\s,;)}\]])""")
_PLACEHOLDER = re.compile(r"(?i)[<>{}$%*]|xxxx|\.\.\.|your|example|dummy|fake|changeme|placeholder|^[/~.]")
_NAME_IN_CODE = re.compile(r"[a-z_.]+[0-9]{0,2}|[A-Z_]+[0-9]{0,2}")


def _looks_real(value: str) -> bool:
    """Return whether a value in a file is more than a word, a variable's name or a placeholder."""
    has_digit = any(char.isdigit() for char in value)
    return (has_digit or len(value) >= 24) and not _PLACEHOLDER.search(value)


def _has_secret_setting(text: str, needs_quotes: bool) -> bool:
    """Return whether text gives a literal to a name such as `api_key`."""
    lowered = (
        text.encode("ascii", "replace").lower().decode()
    )  # Of the same length, as `text.lower()` is not.
    for word in _TELLING_WORD.finditer(lowered):
        before = _NAME_START.search(text, max(word.start() - _LONGEST_NAME, 0), word.start())
        setting = _SETTING.match(text, before.start() if before else word.start())
        if setting is None:
            continue
        name, quote, value = setting.groups()
        is_name = (needs_quotes and not quote) or ("_" in value and _NAME_IN_CODE.fullmatch(value))
        if not is_name and is_surely_secret_name(name) and holds_secret(name, value) and _looks_real(value):
            return True
    return False


def holds_credential(path: str, content: bytes, secrets: Sequence[str]) -> bool:
    """Return whether a file's content has a credential, or one of the process's own `secrets`."""
    # Without its zero bytes, UTF-16 reads as well as UTF-8.
    text = content.replace(b"\0", b"").decode(errors="replace")
    if any(secret in text for secret in secrets) or WEBHOOK.search(text):
        return True
    if any(not _PLACEHOLDER.search(token[0][:12]) for token in KNOWN_TOKEN.finditer(text)):
        return True
    if any(_looks_real(password) for password in _URL_PASSWORD.findall(text)):
        return True
    return _has_secret_setting(text, needs_quotes=path.endswith((".py", ".pyi", ".js", ".ts")))
