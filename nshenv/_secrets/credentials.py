"""Knowing a credential: by the name that it stands under, or by its form.

In model training most things called a token or a key are neither, and a rerun needs the command as it was
typed. So a name is sure (`api_key`), ambiguous (`stage_key`) or harmless (`eos_token`), and for an ambiguous
one the value decides.

The patterns are ours. detect-secrets, the Python library for this, brings `requests` into the environment
being recorded, takes longer to import than a capture takes, and knows neither Hugging Face's nor wandb's tokens.
"""

import enum
import functools
import itertools
import re

from .._regex import regex


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD = regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURE_ENDINGS = tuple(
    _words(
        """password passwd passphrase secret credential cookie jwt apikey accesskey secretkey privatekey
        authkey authorization apitoken authtoken accesstoken hftoken connectionstring"""
    )
)
SERVICES = _words(
    """hf huggingface hub wandb comet neptune mlflow clearml openai anthropic claude gemini google azure aws gcp
    github gh gitlab slack discord telegram kaggle cohere mistral groq together replicate roboflow ngc nvidia
    databricks swanlab modelscope openrouter deepseek dashscope serpapi pinecone pypi npm sentry vault"""
)
_SURE_BEFORE = {
    "signature": _words("amz goog"),
    "key": SERVICES
    | _words(
        "api access private auth license encryption master account subscription app client consumer signing"
    ),
    "token": SERVICES
    | _words("api access private auth refresh bearer oauth bot sas security personal deploy"),
}
_OTHER_OWNERS = _words("api auth access db database mysql postgres redis mongo smtp ftp proxy")
_AMBIGUOUS_LAST_WORDS = _words("pass pw pwd auth sig signature pat bearer dsn webhook creds key token")
_HARMLESS_BEFORE = _words(
    """
    bos eos pad unk mask sep cls start end stop special per next max min num class image sort label text cache
    monitor metric input output target source column group index primary split prompt response loss state dict
    forward backward first second single multi two one placeholder initializer instance trigger eot eod padding
    lang blank pool sil silence noise turn prefix hash
    modifier dist distill register patch video audio think chat feature caption
    """
)
_HARMLESS_BEFORE_KEY = _words("data dataset checkpoint ckpt model json question answer")
# The option is about a credential, or is a switch, and holds none.
_HARMLESS_LAST_WORDS = _words(
    """file path dir name length len size type env var bits dim count limit budget prefix sock method mode
    header expiry ttl weight rate ratio prob index layer lr scale metric rotation frames"""
)
_HARMLESS_FIRST_WORDS = _words("no disable skip ignore num max min without")
_FILLER_LAST_WORDS = _words("value str string prod production dev staging test write read new old")

_NO_VALUE = regex(
    r"""(?x) (?i: true | false | yes | no | none | null | ~ | \?\?\? | \*{3} | )
    | \$ [A-Z_][A-Z0-9_]* | \$\{ [\w.]+ (: \w+)? (:- | ,null | ,'')? \}
    | -? [0-9]{1,3} (\.[0-9]+)? | \$\( [^()]* \) | \{\{ [^{}]* \}\}
    | [\w./~-]* \. (json|ya?ml|toml|txt|pem|key|ini|cfg|env|csv)"""
)
_ONE_SETTING = regex(r"[^,/]*(?=[,/]\w+=)")
# A number, a special token such as `<eos>`, or the name of a column or layer.
_PLAIN_VALUE = regex(r"-?[0-9]{1,5}(\.[0-9]+)?(e-?[0-9]+)?|<[^<>]{1,32}>|\[[A-Z_]{1,16}\]")
_IDENTIFIER = regex(r"[a-z]{1,12}([_./ ]([a-z]{1,12}|[0-9]{1,2}))*")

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
    "AIza": r"[\w-]{35}(?![\w+/-])",
    "ya29.": r"[\w-]{30,}",
    "pypi-AgE": r"[\w-]{20,}",
    "npm_": r"[A-Za-z0-9]{36}",
    "eyJ": r"[\w-]{8,2048}\.[\w-]{8,}\.[\w-]*",
    "-----BEGIN ": r"[A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/=\s\\:,-]{40,}",
}
KNOWN_TOKEN = regex(
    "|".join(
        rf"{re.escape(start)}(?<![A-Za-z0-9]{re.escape(start)}){rest}" for start, rest in _TOKEN_FORMS.items()
    )
)
TOKEN_STARTS = tuple(_TOKEN_FORMS)
WEBHOOK = regex(
    r"(hooks\.slack\.com/\w{1,16}/|/api/webhooks/(?=[0-9]{1,32}/)|\.office\.com/webhookb2/"
    r"|telegram\.org/bot(?=[0-9]{1,16}:))[\w/@:-]+"
)
PASSWORD_AFTER_COMMAND = regex(
    r"((?<![\w-])(?:wandb +login(?: +--\w+){0,4} +|sshpass +-p *|(?:docker|podman) +login\b[^\n;&|]{0,256}? -p +))"
    r"(?![-$ ])([^\s;&|]+)"
)
"""Its groups are the command, and the password."""


class _Secrecy(enum.Enum):
    HARMLESS = enum.auto()
    POSSIBLE = enum.auto()
    """A credential unless its value is a number or a special token."""
    POSSIBLE_KEY = enum.auto()
    """The same, but it may also be the key of a mapping."""
    SURE = enum.auto()


def _has_sure_pair(words: list[str]) -> bool:
    for (first, second), after in zip(itertools.pairwise(words), [*words[2:], ""], strict=False):
        # The `api_key_id` of a service is a credential; a `hub_token_id` is a place in a vocabulary.
        is_pair = first in _SURE_BEFORE.get(second.removesuffix("s"), ())
        if (is_pair and (second, after) != ("token", "id")) or (first, second) == ("connection", "string"):
            return True
    return words[-2:] == ["key", "id"]


def _secrecy_of_ending(name: str) -> _Secrecy:
    """Judge a name that says last what it holds, as most do."""
    *groups, leaf = name.rstrip(".").split(".")
    own = [word.lower() for word in _WORD.findall(leaf)]
    words = [word.lower() for word in _WORD.findall(".".join(groups))] + own
    if not own or name in ("PWD", "OLDPWD"):
        return _Secrecy.HARMLESS
    if own[-1] in _HARMLESS_LAST_WORDS or own[0] in _HARMLESS_FIRST_WORDS:
        return _Secrecy.HARMLESS
    if any(word.removesuffix("s").endswith(_SURE_ENDINGS) for word in words) or _has_sure_pair(words):
        return _Secrecy.SURE
    while len(words) > 1 and words[-1] in _FILLER_LAST_WORDS:
        words.pop()
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if last not in _AMBIGUOUS_LAST_WORDS and not last.endswith("token"):
        return _Secrecy.HARMLESS
    # In `image.token`, the group says nothing of what the token is. In `image.key`, it does.
    is_qualified = len(own) > 1 or last != "token"
    if (is_qualified and before in _HARMLESS_BEFORE) or (last == "key" and before in _HARMLESS_BEFORE_KEY):
        return _Secrecy.HARMLESS
    may_name_something = (last == "key" and before and not name.isupper()) or last == "signature"
    return _Secrecy.POSSIBLE_KEY if may_name_something else _Secrecy.POSSIBLE


@functools.lru_cache(maxsize=4096)
def _secrecy_of(name: str) -> _Secrecy:
    secrecy = _secrecy_of_ending(name)
    words = [word.lower() for word in _WORD.findall(name.rpartition(".")[2])]
    # `token_hf` and `key_for_wandb` say first what they hold, and last whose it is.
    ends_with_owner = len(words) > 1 and (words[-1] in SERVICES or words[-1] in _OTHER_OWNERS)
    if secrecy is _Secrecy.HARMLESS and ends_with_owner and words[0] in _AMBIGUOUS_LAST_WORDS:
        return _secrecy_of_ending(f"{words[-1]}_{words[0]}")
    return secrecy


def ends_like_secret_name(name: str) -> bool:
    """As `is_secret_name`, going by the name's ending alone. `changes_sha256` is defined by this."""
    return _secrecy_of_ending(name) is not _Secrecy.HARMLESS


def is_secret_name(name: str) -> bool:
    """Return whether something of this name may hold a credential."""
    return _secrecy_of(name) is not _Secrecy.HARMLESS


def is_surely_secret_name(name: str) -> bool:
    """Return whether a name leaves no doubt, as `api_key` does and `token` does not."""
    return _secrecy_of(name) is _Secrecy.SURE


def holds_secret(name: str, value: str) -> bool:
    """Return whether this value, under this name, is a credential. A switch, a reference or a file is none."""
    secrecy = _secrecy_of(name)
    if secrecy is _Secrecy.HARMLESS or _NO_VALUE.fullmatch(value):
        return False
    if secrecy is _Secrecy.SURE:
        return True
    if secrecy is _Secrecy.POSSIBLE_KEY and _IDENTIFIER.fullmatch(value):
        return False
    # A sweep names its folders `pass=2/lr=1`.
    first = _ONE_SETTING.match(value)
    return not _PLAIN_VALUE.fullmatch(first[0] if first else value)
