"""Masking credentials in URLs, variables, command lines and messages.

Every pattern here is linear in its input: a record's text can be megabytes long.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from .._regex import regex
from .credentials import (
    KNOWN_TOKEN,
    PASSWORD_AFTER_COMMAND,
    TOKEN_STARTS,
    WEBHOOK,
    holds_secret,
    is_secret_name,
    is_surely_secret_name,
)

MASK = "***"

_ONE_WORD = regex(r"[^\s=:]*")
_URL_PASSWORD = regex(r"://[^\s/:@]*:([^\s/@]+)@")
# Masking `postgres` or `1` wherever it appears would damage paths and arguments, and hide nothing.
_TOO_COMMON = regex(r".{0,5}|[A-Za-z][a-z]{0,11}|[0-9.]{0,7}|[/~](\.?[a-z0-9_.-]+/?)+")

# A password may hold an unescaped `@`, and in careless URLs a `/`, `?` or `#`. Where it is
# unclear which `@` ends it, the last before a `host/` does: a wrong URL is better than a leak.
_USERINFO = regex(
    r"""(?<=://)(?:
        (?!\[)[^\s/:@]{0,256}:(?![0-9]{1,5}(?:[/?#,]|$))
            (?: (?:(?![,;][\w+]{1,16}://)\S){0,512}@(?=[\w.-]{1,256}(?::[0-9]{1,5})?/)
              | (?:(?!://)[^\s@]){0,2048}@(?:[^\s/@,]{0,256}@){0,16} )
        | (?:[^\s/@?#]{0,2048}@){1,16}
    )""",
    re.VERBOSE,
)
# An ssh login, an Azure container or a model's name is part of the address. Elsewhere a lone name is a token.
_NAMING_SCHEMES = ("ssh://", "abfs://", "abfss://", "wasb://", "wasbs://", "pkg://")
_ESCAPED_USERINFO = regex(r"(?i)(?<=%3A%2F%2F)(?:(?!%2F)\S){1,512}(?:%40|@)")
# A host must follow, so that `ndcg:recall@10` and `image:tag@sha256:...` are none.
_BARE_USERINFO = regex(
    r"""(?<![^\s=,;'"(])[\w.%+-]{1,256}:(?!//)[^\s/@]{1,512}@(?!sha256:)
    (?= \[ | localhost | tcp\( | [\w-]{1,64}:[0-9/] | [\w.-]{1,256}\.[a-z]{2} | (?:[0-9]{1,3}\.){3} )""",
    re.VERBOSE,
)
_CONDA_TOKEN = regex(r"(://[^\s/]{1,256}/t/)[^\s/]+")
_AUTH_SCHEME = regex(r"(?i)\b(bearer +|authorization: *(?:basic|token) +)[\w.~+/=-]{6,}")
_LOGIN_OPTIONS = ("-u", "--user", "--proxy-user")
_LOGIN = regex(r"""((?<!\S)(?:-u ?|--(?:proxy-)?user[= ])["']?[A-Za-z][\w.@-]{0,256}:)(?!//)[^\s"']+""")

_NAMED = regex(r"""(?<![\w.-])(--?[\w.-]{1,128}(?= )|[\w.-]{1,128}(?=\\?["']?\s{0,16}[=:]))""")
_SEPARATOR = regex(r"""\\?["']?\s{0,16}(?:=|:(?!//))\s{0,64}| +(?!--)""")
_QUOTED = r"""\\"(?:(?!\\").)*\\"|"(?:[^"\\]|\\.)*"|'[^']*'"""
_GROUP = regex(rf"""{_QUOTED}|\[(?:{_QUOTED}|[^\]"'])*\]|\$?\{{(?:{_QUOTED}|[^}}"'])*\}}""", re.DOTALL)
# A value with no quotes runs to white space, or to what can only be the next setting.
_BARE_VALUE = regex(r"""(?:(?![,;] ?["']?\w{1,64}["']?[=:]|[,}\]]+(?:\s|$))\S)+""")
_QUERY_VALUE = regex(r"(?:(?!&[\w.-]{1,64}=)\S)+")
_REST = regex(r".+", re.DOTALL)

_OPTION = regex(r"--?[\w.-]+")
# A bare name may take the next argument too, as with yacs.
_BARE_NAME = regex(r"[A-Za-z][\w.]{0,128}")
_ASSIGNMENT = regex(r"(?:--?[\w-]+=)??[-+~]{0,2}([\w./-]+)=")


def own_secrets() -> list[str]:
    return secrets_in([dict(os.environ)])


def secrets_in(environments: Iterable[Mapping[str, str]]) -> list[str]:
    """Return the credentials in some processes' variables, also as a URL spells them, the longest first."""
    found = set()
    for variables in environments:
        for name, value in variables.items():
            if is_secret_name(name) and holds_secret(name, value.strip()):
                found.add(value.strip())
            elif "@" in value:
                found.update(_URL_PASSWORD.findall(value))
    distinctive = {value for value in found if not _TOO_COMMON.fullmatch(value)}
    escaped = {quote(value, safe="", errors="surrogateescape") for value in distinctive}
    return sorted(distinctive | escaped, key=len, reverse=True)


def mask_within(value: Any, secrets: Sequence[str]) -> Any:
    """Return a string, a path, or lists and dicts of them, with each of `secrets` masked."""
    if not secrets:
        return value
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, PurePath) and any(secret in str(value) for secret in secrets):
        return type(value)(mask_within(str(value), secrets))
    elif isinstance(value, list):
        return [mask_within(item, secrets) for item in value]
    elif isinstance(value, dict):
        return {mask_within(key, secrets): mask_within(item, secrets) for key, item in value.items()}
    return value


def _without_userinfo(text: str, replacement: str) -> str:
    def replace(match: re.Match[str]) -> str:
        is_login = match.string.endswith(_NAMING_SCHEMES, 0, match.start()) and ":" not in match[0]
        return match[0] if is_login else replacement

    if "@" in text:
        text = _BARE_USERINFO.sub(replacement, _USERINFO.sub(replace, text))
    return _ESCAPED_USERINFO.sub(replacement.replace("@", "%40"), text) if "%" in text else text


def _value_after(text: str, name: re.Match[str]) -> re.Match[str] | None:
    """Return the value that follows a name in text: quoted, in brackets, or bare."""
    separator = _SEPARATOR.match(text, name.end())
    if separator is None:
        return None
    start = separator.end()
    if text.endswith(("?", "&"), 0, name.start()):
        return _QUERY_VALUE.match(text, start)
    # After a bracket or a quote that never closes, as in a message that was cut, all the rest is the value.
    is_opened = text.startswith(("[", "{", '"', "'"), start)
    return _GROUP.match(text, start) or (_REST if is_opened else _BARE_VALUE).match(text, start)


def _mask_named_values(text: str) -> str:
    pieces = []
    done = 0
    for name in _NAMED.finditer(text):
        if name.start() < done or not is_secret_name(name[0]):
            continue
        value = _value_after(text, name)
        if value and holds_secret(name[0], value[0].strip("\\\"'")):
            pieces += [text[done : value.start()], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])


def redact(text: str, secrets: Sequence[str] | None = None) -> str:
    """Return `text` with a mask in place of each credential. `secrets` is `own_secrets()`, if at hand."""
    text = mask_within(text, own_secrets() if secrets is None else secrets)
    text = _without_userinfo(text, f"{MASK}@")
    # Most texts need few of the patterns, which take a while to compile.
    if any(start in text for start in TOKEN_STARTS):
        text = KNOWN_TOKEN.sub(MASK, text)
    if _ONE_WORD.fullmatch(text):
        return WEBHOOK.sub(rf"\1{MASK}", text)
    for pattern in (_CONDA_TOKEN, WEBHOOK, _AUTH_SCHEME, _LOGIN, PASSWORD_AFTER_COMMAND):
        text = pattern.sub(rf"\1{MASK}", text)
    return _mask_named_values(text)


def redact_address(url: str) -> str:
    """Return the URL of a remote, a package or a channel without its user and password.

    No mask stands in their place: it is an address to fetch from, which then works with a credential helper.
    """
    return redact(_without_userinfo(url, ""))


def redact_value(name: str, value: str, secrets: Sequence[str] | None = None) -> str:
    """Return the value of a variable or a parameter: a mask if it is a credential, else redacted."""
    return MASK if holds_secret(name, value) else redact(value, secrets)


def _takes_secret(argument: str) -> bool:
    """Return whether an argument is a name whose value, the next argument, may be a credential."""
    if _OPTION.fullmatch(argument):
        return is_secret_name(argument)
    if not _BARE_NAME.fullmatch(argument) or not ("." in argument or "_" in argument):
        return False
    # A module or a layer may be called `attn.in_key`, so only a name in capitals may leave doubt.
    return is_secret_name(argument) if argument.isupper() else is_surely_secret_name(argument)


def _redact_argument(argument: str, before: Sequence[str], secrets: Sequence[str]) -> str:
    """Return an argument that is no secret option's value, given the two before it."""
    assignment = _ASSIGNMENT.match(argument) if "=" in argument else None
    inner = _ASSIGNMENT.match(argument, assignment.end()) if assignment else None
    for setting in (assignment, inner):
        if setting and holds_secret(setting[1], argument[setting.end() :].strip("\"'")):
            return redact(argument[: setting.end()], secrets) + MASK
    if before and before[-1] in _LOGIN_OPTIONS and re.match(r"[A-Za-z][\w.@-]*:(?!//)", argument):
        return f"{argument.partition(':')[0]}:{MASK}"
    if " ".join(before).endswith(("wandb login", "sshpass -p")) and not argument.startswith("-"):
        return MASK
    return redact(argument, secrets)


def redact_arguments(arguments: Iterable[str]) -> list[str]:
    """Return a command line with the names of secret options kept and their values masked."""
    result: list[str] = []
    secrets = own_secrets()
    name = None
    for argument in arguments:
        if name and not argument.startswith("--") and holds_secret(name, argument):
            result.append(MASK)
            # An option such as `--api_keys` takes all the values up to the next option.
            name = name if name.endswith("s") and not argument.startswith("-") else None
        else:
            result.append(_redact_argument(argument, result[-2:], secrets))
            name = argument if _takes_secret(argument) else None
    return result
