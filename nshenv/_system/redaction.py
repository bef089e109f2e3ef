"""Removal of credentials from URLs, variables, command lines and messages.

Every pattern here is linear in its input: a record's text can be megabytes long.
"""

import re
from collections.abc import Iterable

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDINGS = (
    "password", "passwd", "passphrase", "secret", "credential", "cookie", "jwt", "apikey", "accesskey",
    "secretkey", "privatekey", "authkey", "authorization", "signature",
)  # fmt: skip
_SECRET_LAST_WORDS = frozenset(
    {"pass", "pw", "pwd", "auth", "sig", "pat", "bearer", "dsn", "webhook", "creds"}
)
_SECRET_LAST_PAIRS = frozenset(
    {
        "key id",
        "api keys",
        "access keys",
        "access tokens",
        "api tokens",
        "auth tokens",
        "hf tokens",
        "hub tokens",
    }
)
# In model training, most things called a token or a key are neither.
_HARMLESS_BEFORE = frozenset(
    """
    bos eos pad unk mask sep cls start end stop special per next max min num class image
    sort label text cache monitor metric input output target source data dataset column group index
    primary split prompt response loss state dict forward backward first second single multi two one
    placeholder initializer instance trigger
    """.split()  # noqa: SIM905
)
_HARMLESS_LAST_WORDS = frozenset({"file", "path", "dir", "name", "length", "size", "type", "env"})

# A password may hold an unescaped `@`, and in careless URLs a `/`, `?` or `#`. Where it is
# unclear which `@` ends it, the last before a `host/` does: a wrong URL is better than a leak.
_USERINFO = re.compile(
    r"""(?<=://)(?:
        (?!\[)[^\s/:@]{0,256}:(?![0-9]{1,5}(?:[/?#,]|$))
            (?: (?:(?![,;][\w+]{1,16}://)\S){0,512}@(?=[\w.-]{1,256}(?::[0-9]{1,5})?/)
              | (?:(?!://)[^\s@]){0,2048}@(?:[^\s/@,]{0,256}@){0,16} )
        | (?:[^\s/@?#]{0,2048}@){1,16}
    )""",
    re.VERBOSE,
)
_NAMING_SCHEMES = ("ssh://", "abfs://", "abfss://", "wasb://", "wasbs://")
_ESCAPED_USERINFO = re.compile(r"(?i)(%3A%2F%2F)(?:(?!%2F)\S){1,512}(?:%40|@)")
_BARE_USERINFO = re.compile(r"(?<![^\s=,;'\"(])[\w.%+-]{1,256}:(?!//)[^\s/@]{1,512}@(?!sha256:)(?=[\w\[])")
_CONDA_TOKEN = re.compile(r"(://[^\s/]{1,256}/t/)[^\s/]+")
_WEBHOOK = re.compile(
    r"(hooks\.slack\.com/\w{1,16}/|/api/webhooks/(?=[0-9]{1,32}/)|\.office\.com/webhookb2/)[\w/@-]+"
)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|sk-(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|pypi-AgE[\w-]{20,}"
    r"|wandb_v1_[\w-]{20,}|eyJ[\w-]{8,2048}\.[\w-]{8,}\.[\w-]*)"
)
_AUTH_SCHEME = re.compile(r"(?i)\b(bearer +|authorization: *(?:basic|token) +)[\w.~+/=-]{6,}")
_NAMED = re.compile(r"""(?<![\w.-])(--?[\w.-]{1,128}(?= )|[\w.-]{1,128}(?=\\?["']? ?[=:]))""")
_VALUE = re.compile(r"""(\\?["']? ?[=:] ?| +)(?!--|//)("[^"]*"|'[^']*'|(?:(?!,\w{1,64}=)[^\s&])+)""")
# Also a bare name that takes the next argument, as with yacs. A module or a layer may be called `in_key`,
# so a dotted or lower-case one must leave no doubt.
_FLAG = re.compile(
    r"--?[\w.-]+|[A-Z0-9]+_[A-Z0-9_]+"
    r"|(?i:[\w.]{1,128}[._](password|secret)|([\w.]{1,128}[._])?(api_?key|wandb[._]key|(hf|hub|auth|access|api)_token))"
)
_ASSIGNMENT = re.compile(r"[-+~]{0,2}([\w./-]+)=")


def is_secret_name(name: str) -> bool:
    """Whether a variable, flag or key of this name holds a credential."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _HARMLESS_LAST_WORDS or name == "PWD":
        return False
    if any(word.removesuffix("s").endswith(_SECRET_ENDINGS) for word in words):
        return True
    if words[-1] in ("value", "str", "string") and len(words) > 1:
        words.pop()
    if " ".join(words[-2:]) in _SECRET_LAST_PAIRS:
        return True
    if words[-1] in _SECRET_LAST_WORDS or words[-1] == "key" or words[-1].endswith("token"):
        return len(words) == 1 or words[-2] not in _HARMLESS_BEFORE
    return False


def _drop_userinfo(match: re.Match[str]) -> str:
    # An ssh login or an Azure container is part of the address. Elsewhere a lone name is usually a token.
    is_login = match.string.endswith(_NAMING_SCHEMES, 0, match.start()) and ":" not in match[0]
    return match[0] if is_login else ""


def _mask_named_values(text: str) -> str:
    pieces, done = [], 0
    for name in _NAMED.finditer(text):
        if name.start() >= done and is_secret_name(name[0]) and (value := _VALUE.match(text, name.end())):
            pieces += [text[done : value.start(2)], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])


def redact(text: str) -> str:
    """`text` without credentials. A URL loses its user and password, and so stays usable."""
    if "@" in text:
        text = _BARE_USERINFO.sub("", _USERINFO.sub(_drop_userinfo, text))
    if "%" in text:
        text = _ESCAPED_USERINFO.sub(r"\1", text)
    text = _CONDA_TOKEN.sub(rf"\1{MASK}", text)
    text = _WEBHOOK.sub(rf"\1{MASK}", text)
    text = _KNOWN_TOKEN.sub(MASK, text)
    text = _AUTH_SCHEME.sub(rf"\1{MASK}", text)
    return _mask_named_values(text)


def redact_arguments(arguments: Iterable[str]) -> list[str]:
    """A command line with the names of secret options kept and their values masked."""
    result, flag, count = [], "", 0
    for argument in arguments:
        assignment = _ASSIGNMENT.match(argument)
        takes_several = flag.endswith("s") and not argument.startswith("-")
        if is_secret_name(flag) and not argument.startswith("--") and (count == 0 or takes_several):
            result.append(MASK)
        elif assignment and is_secret_name(assignment[1]):
            result.append(assignment[0] + MASK)
        elif count == 0 and flag in ("-u", "--user") and re.match(r"[\w.@-]+:", argument):
            result.append(f"{argument.partition(':')[0]}:{MASK}")
        else:
            result.append(redact(argument))
        flag, count = (argument, 0) if _FLAG.fullmatch(argument) and result[-1] != MASK else (flag, count + 1)
    return result
