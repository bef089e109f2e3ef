"""Knowing a credential: by the name that it stands under, by its form, or by how a file spells it.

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
import string
from collections.abc import Sequence


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURE_ENDINGS = tuple(
    _words(
        """password passwd passphrase secret credential cookie jwt apikey accesskey secretkey privatekey
        authkey authorization apitoken authtoken accesstoken hftoken connectionstring"""
    )
)
_SERVICES = _words(
    """hf huggingface hub wandb comet neptune mlflow clearml openai anthropic claude gemini google azure aws gcp
    github gh gitlab slack discord telegram kaggle cohere mistral groq together replicate roboflow ngc nvidia
    databricks swanlab modelscope openrouter deepseek dashscope serpapi pinecone pypi npm sentry vault"""
)
_SURE_BEFORE = {
    "signature": _words("amz goog"),
    "key": _SERVICES
    | _words(
        "api access private auth license encryption master account subscription app client consumer signing"
    ),
    "token": _SERVICES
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

_NO_VALUE = re.compile(
    r"""(?x) (?i: true | false | yes | no | none | null | ~ | \?\?\? | \*{3} | )
    | \$ [A-Z_][A-Z0-9_]* | \$\{ [\w.]+ (: \w+)? (:- | ,null | ,'')? \}
    | -? [0-9]{1,3} (\.[0-9]+)? | \$\( [^()]* \) | \{\{ [^{}]* \}\}
    | [\w./~-]* \. (json|ya?ml|toml|txt|pem|key|ini|cfg|env|csv)"""
)
_ONE_SETTING = re.compile(r"[^,/]*(?=[,/]\w+=)")
# A number, a special token such as `<eos>`, or the name of a column or layer.
_PLAIN_VALUE = re.compile(r"-?[0-9]{1,5}(\.[0-9]+)?(e-?[0-9]+)?|<[^<>]{1,32}>|\[[A-Z_]{1,16}\]")
_IDENTIFIER = re.compile(r"[a-z]{1,12}([_./ ]([a-z]{1,12}|[0-9]{1,2}))*")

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
_SIGNED_URL = re.compile(r"[?&](?:amp;)?(?:sig|(?:X-\w{1,8}-)?[Ss]ignature)=([\w%+/=-]{16,512})")
_TELLING_WORD = re.compile(r"key|token|pass|secret|authorization|login")
_LONGEST_NAME = 128
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_NAME = re.compile(r"[\w.-]{1,128}")
# What stands between a name and its literal: punctuation, a type, a tag, or the word for a default.
_FILLER = re.compile(
    r"""(?:[\s"'=:,()\[\]|>-]|\\(?=")|\$\{(?:oc\.env:)?\w+[:,]|</name>|<value>
    |(?:str|SecretStr|Optional|None|type|default|value|key|token|Bearer|Basic|Field)(?=[\s=:,\[\](|])){1,80}""",
    re.VERBOSE,
)
_QUOTED_LITERAL = re.compile(r"""(?<=["'])[^\s"'\\]{6,512}(?=\\?["'])""")
_BARE_LITERAL = re.compile(r"""[^\s"',;()}\]<\\]{8,512}(?![^\s"',;)}\]<\\])""")
# As in `name = "`, `"name": "`, `["name"] = "` and `<name>`. A notebook escapes its quotes.
_ASSIGNS = re.compile(r"""(\\?["'])?\]? *[=:] *(\\?["'])?|>""")
_PLACEHOLDER = re.compile(
    r"""(?ix) <.*> | \{.*\} | \$\{ | %\( | %[sd]\b | ^%\w+%$ | \*\*\* | xxxx | \.\.\. | ^[/~.$<{]
    | your | example | dummy | fake | change | placeholder | abc123"""
)
_NAME_IN_CODE = re.compile(r"([a-z]+[_.])+[a-z0-9]+|([A-Z]+_)+[A-Z0-9]+")
_CHANGE_OF_CLASS = re.compile(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])")
_LONG_PASSPHRASE = 16
_GROUP_NAME = re.compile(r"""(?<![a-z])([a-z]+)["']?(?: *[:=]\s*\{|: *\r?\n|\]|>|\.)""")
_REACH_OF_GROUP = 200
"""How far before a setting the name of its group is sought, in characters."""
_SETTING = re.compile(r"""(?m)^[ \t]*(?:export +)?["']?([\w.-]{1,128})["']? *[=:] *["']?([^\s"',]+)""")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")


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
    ends_with_owner = len(words) > 1 and (words[-1] in _SERVICES or words[-1] in _OTHER_OWNERS)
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


def _looks_chosen(value: str) -> bool:
    """Return whether a value is more than a number, a word, a variable's name or a placeholder."""
    is_mixed = any(char.isdigit() for char in value) and any(char.isalpha() for char in value)
    is_long = len(value) >= _LONG_PASSPHRASE and value.isalpha() and value.islower()
    return (is_mixed or is_long) and not _PLACEHOLDER.search(value) and not _NAME_IN_CODE.fullmatch(value)


def _looks_random(value: str) -> bool:
    is_long = len(value) >= _LONG_PASSPHRASE
    return is_long and len(_CHANGE_OF_CLASS.findall(value)) >= 4 and _looks_chosen(value)


def _is_secret_setting(text: str, name: re.Match[str], is_source: bool) -> bool:
    """Return whether a name in a file, such as `api_key`, is followed by a literal that is its value."""
    between = _FILLER.match(text, name.end())
    if between is None:
        return False
    literal = _QUOTED_LITERAL.match(text, between.end()) or _BARE_LITERAL.match(text, between.end())
    # In source code, a value with no quotes is a variable. `name=value` may be within a string, though.
    if literal is None or (is_source and not re.search(r"""["']|^=$""", between[0])):
        return False
    value = literal[0]
    if is_surely_secret_name(name[0]) and holds_secret(name[0], value):
        is_assigned = _ASSIGNS.fullmatch(between[0]) and (between[0].endswith(("'", '"')) or not is_source)
        return _looks_chosen(value) if is_assigned else _looks_random(value)
    # Under other names, such as `sample_token`, random text is more often the id of something.
    last_part = name[0].lstrip("-").rpartition(".")[2].lower()
    if last_part == "key":
        # It may be in the group of a service, as in `wandb: {key: ...}`.
        before = text[max(name.start() - _REACH_OF_GROUP, 0) : name.start()].lower()
        return _looks_random(value) and not _SERVICES.isdisjoint(_GROUP_NAME.findall(before))
    return last_part in ("token", "login") and _looks_random(value)


def _has_secret_setting(text: str, is_source: bool) -> bool:
    # Unlike `text.lower()`, this keeps each character at its index.
    lowered = text.encode("ascii", "replace").lower().decode()
    end_of_name = 0
    for word in _TELLING_WORD.finditer(lowered):
        if word.start() < end_of_name:
            continue
        before = text[max(word.start() - _LONGEST_NAME, end_of_name) : word.start()]
        name = _NAME.match(text, word.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS)))
        if name:
            end_of_name = name.end()
            if _is_secret_setting(text, name, is_source):
                return True
    return False


def has_known_token(text: str, secrets: Sequence[str]) -> bool:
    """Return whether text has a token of a well-known form, or one of the process's own `secrets`."""
    for secret in secrets:
        # A variable's value may be such as `dummy-key`, which a local server takes and code may name.
        is_stand_in = _PLACEHOLDER.search(secret) and len(_CHANGE_OF_CLASS.findall(secret)) < 4
        if not is_stand_in and secret in text:
            return True
    for token in KNOWN_TOKEN.finditer(text):
        is_function = text.startswith("(", token.end())
        if not is_function and not _PLACEHOLDER.search(token[0][:12]):
            return True
    return False


def has_credential(text: str, secrets: Sequence[str], is_source: bool) -> bool:
    """Return whether the text of a file has a token, a password or a signed URL."""
    return (
        has_known_token(text, secrets)
        or bool(WEBHOOK.search(text))
        or any(map(_looks_chosen, _PASSWORD.findall(text)))
        or any(map(_looks_chosen, _SIGNED_URL.findall(text)))
        or _has_secret_setting(text, is_source)
    )


def has_possible_credential(text: str, is_source: bool) -> bool:
    """Return whether text has what could be a credential. It is for a file whose name suggests one."""
    if any(map(_looks_random, _LONG_WORD.findall(text))):
        return True
    if is_source:
        return False
    settings = _SETTING.findall(text)
    if any(holds_secret(name, value) and not _PLACEHOLDER.search(value) for name, value in settings):
        return True
    # The file's name may be all the name that the value has.
    words = text.split()
    return not settings and len(words) == 1 and not words[0].startswith(("{", "[", "<"))
