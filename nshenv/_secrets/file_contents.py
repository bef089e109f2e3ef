"""Knowing a credential by how a file spells it."""

import re
import string
from collections.abc import Iterator, Sequence

from .._regex import regex
from .credentials import (
    KNOWN_TOKEN,
    PASSWORD_AFTER_COMMAND,
    SERVICES,
    WEBHOOK,
    holds_secret,
    is_surely_secret_name,
)

_PASSWORD = regex(
    r"""(?:://|\s-u ["']?|\s--user[= ]["']?)[^\s/:@'"]{0,256}:([^\s/@'"]{6,256})(?:@[\w\[]|["']?\s)"""
)
# As in `auth=("me", "...")`, `HTTPBasicAuth("me", "...")` and `server.login("me", "...")`.
_USER_AND_PASSWORD = regex(
    r"""(?:uth *= *|uth|\.login)\(\s*\\?["'][^\s"']{1,256}["'],\s*\\?["']([^\s"'\\]{6,256})\\?["']"""
)
# In a pickle: the end of a name, a note for the memo, and the opcode and length of the string that follows.
_PICKLED_SETTING = regex(r"(?s)([\w.-]{3,40}?)(?:\x94|q.|r...\0)(?:\x8c(.)|X(.)\0\0\0)")
_SIGNED_URL = regex(r"[?&](?:amp;)?(?:sig|(?:X-\w{1,8}-)?[Ss]ignature)=([\w%+/=-]{16,512})")
_TELLING_WORD = regex(r"key|token|pass|secret|authorization|login")
_LONGEST_NAME = 128
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_NAME = regex(r"[\w.-]{1,128}")
# What stands between a name and its literal: punctuation, a type, a tag, or the word for a default.
_FILLER = regex(
    r"""(?:[\s"'=:,()\[\]|>-]|\?=|\\(?=")|\$\{(?:oc\.env:)?\w+[:,]|</name>|<value>
    |(?:str|SecretStr|Optional|None|type|default|value|key|token|Bearer|Basic|Field)(?=[\s=:,\[\](|])){1,80}""",
    re.VERBOSE,
)
_QUOTED_LITERAL = regex(r"""(?<=["'])[^\s"'\\]{6,512}(?=\\?["'])""")
_BARE_LITERAL = regex(r"""[^\s"',;()}\]<\\]{8,512}(?![^\s"',;)}\]<\\])""")
# As in `name = "`, `"name": "`, `["name"] = "`, `<name>` and make's `NAME ?=`. A notebook escapes its quotes.
_ASSIGNS = regex(r"""(\\?["'])?\]? *(:|[:?]?=) *(\\?["'])?|>""")
_PLACEHOLDER = regex(
    r"""(?ix) <.*> | \{.*\} | \$\{ | %\( | %[sd]\b | ^%\w+%$ | \*\*\* | xxxx | \.\.\. | ^[/~.$<{]
    | your | example | dummy | fake | change | placeholder | abc123"""
)
_NAME_IN_CODE = regex(r"([a-z]+[_.])+[a-z0-9]+|([A-Z]+_)+[A-Z0-9]+")
_CHANGE_OF_CLASS = regex(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])")
_LONG_PASSPHRASE = 16
_GROUP_NAME = regex(r"""(?<![a-z])([a-z]+)["']?(?: *[:=]\s*\{|: *\r?\n|\]|>|\.| $)""")
_REACH_OF_GROUP = 200
"""How far before a setting the name of its group is sought, in characters."""
_SETTING = regex(r"""(?m)^[ \t]*(?:export +)?["']?([\w.-]{1,128})["']? *[=:] *["']?([^\s"',]+)""")
_LONG_WORD = regex(r"[A-Za-z0-9]{20,}")
# A password may be any word, so it is known by how it is set: to a whole literal, which is no sum or call.
_PASSWORD_NAME = regex(r"(?i).*pass(word|wd|phrase)")
_SET_TO_QUOTED = regex(r"""(?:\\?["'])?\]? *[=:] *\\?["']([^\s"'\\]{6,512})\\?["'] *(?![ +%.])""")
_SET_TO_BARE = regex(r"""(?m)(?: *= *|: +|>)([^\s"'<\\,;(){}\[\]`]{6,512})(?:</|[ \t]+#|[ \t\r]*$)""")
# A capital follows a small letter, as it does in no sentence about the option, and in no `--password PASSWORD`.
_GIVEN_TO_OPTION = regex(r""" ["']?(?=\w{0,512}?[a-z][A-Z])([^\s"'\\]{6,512})""")
# What samples, schemas and local servers have in a password's place.
_STOCK_PASSWORD = regex(
    r"""(?ix) .* (pass|pwd|secret|admin|test|default|redacted|hidden) .* | [*&!].* | \W+
    | drowssap | postgres | mariadb | mongodb | airflow | mlflow | grafana
    | string\?? | required | optional | prompt | anonymous@?"""
)


def _looks_chosen(value: str) -> bool:
    """Return whether a value is more than a number, a word, a variable's name or a placeholder."""
    is_mixed = any(char.isdigit() for char in value) and any(char.isalpha() for char in value)
    is_long = len(value) >= _LONG_PASSPHRASE and value.isalpha() and value.islower()
    return (is_mixed or is_long) and not _PLACEHOLDER.search(value) and not _NAME_IN_CODE.fullmatch(value)


def _looks_random(value: str) -> bool:
    is_long = len(value) >= _LONG_PASSPHRASE
    return is_long and len(_CHANGE_OF_CLASS.findall(value)) >= 4 and _looks_chosen(value)


def _sets_password(text: str, name: re.Match[str], is_source: bool) -> bool:
    """Return whether a name such as `db_password` is set to a literal, even one with no digit in it."""
    if not _PASSWORD_NAME.fullmatch(name[0]):
        return False
    literal = _SET_TO_QUOTED.match(text, name.end())
    if literal is None and name[0].startswith("--"):
        literal = _GIVEN_TO_OPTION.match(text, name.end())
    if literal is None and not is_source:
        literal = _SET_TO_BARE.match(text, name.end())
    if literal is None or not holds_secret(name[0], literal[1]):
        return False
    value = literal[1]
    return not (
        _PLACEHOLDER.search(value) or _NAME_IN_CODE.fullmatch(value) or _STOCK_PASSWORD.fullmatch(value)
    )


def _is_secret_setting(text: str, name: re.Match[str], is_source: bool) -> bool:
    """Return whether a name in a file, such as `api_key`, is followed by a literal that is its value."""
    between = _FILLER.match(text, name.end())
    if between is None:
        return False
    literal = _QUOTED_LITERAL.match(text, between.end()) or _BARE_LITERAL.match(text, between.end())
    if literal is None:
        return False
    value = literal[0]
    # In source code, a value with no quotes is a variable. It may be within a string or a comment, though.
    may_be_variable = is_source and not re.search(r"""["']|^=$""", between[0])
    if may_be_variable and not (value.isalnum() and _looks_random(value)):
        return False
    if is_surely_secret_name(name[0]) and holds_secret(name[0], value):
        is_assigned = _ASSIGNS.fullmatch(between[0]) and (between[0].endswith(("'", '"')) or not is_source)
        is_option = name[0].startswith("--") and between[0] in (" ", ' "', " '")
        return _looks_chosen(value) if is_assigned or is_option else _looks_random(value)
    # Under other names, such as `sample_token`, random text is more often the id of something.
    last_part = name[0].lstrip("-").rpartition(".")[2].lower()
    if last_part == "key":
        # It may be in the group of a service, as in `wandb: {key: ...}`.
        before = text[max(name.start() - _REACH_OF_GROUP, 0) : name.start()].lower()
        return _looks_random(value) and not SERVICES.isdisjoint(_GROUP_NAME.findall(before))
    return last_part in ("token", "login") and _looks_random(value)


def _telling_words(text: str) -> Iterator[int]:
    """Yield the index of each word such as `key` or `TOKEN`."""
    # Unlike `text.lower()`, this keeps each character at its index.
    lowered = text.encode("ascii", "replace").lower().decode()
    return (word.start() for word in _TELLING_WORD.finditer(lowered))


def _start_of_name(text: str, word: int, earliest: int = 0) -> int:
    """Return the index at which the name begins that has a word at this index."""
    before = text[max(word - _LONGEST_NAME, earliest) : word]
    return word - len(before) + len(before.rstrip(_NAME_CHARACTERS))


def _has_secret_setting(text: str, is_source: bool) -> bool:
    end_of_name = 0
    for word in _telling_words(text):
        if word < end_of_name:
            continue
        name = _NAME.match(text, _start_of_name(text, word, end_of_name))
        if name:
            end_of_name = name.end()
            if _is_secret_setting(text, name, is_source) or _sets_password(text, name, is_source):
                return True
    return False


def _passwords_of_commands(text: str) -> list[str]:
    """Return those that follow a command such as `wandb login`, also where that stands in a string."""
    if "login" not in text and "sshpass" not in text:
        return []
    found = (password.lstrip("\\\"'") for _, password in PASSWORD_AFTER_COMMAND.findall(text))
    return [re.split(r"""[\\"'`]""", password)[0] for password in found]


def has_pickled_credential(text: str) -> bool:
    """Return whether a pickle, read as Latin-1, has a credential among its settings, as saved arguments may."""
    for word in _telling_words(text):
        setting = _PICKLED_SETTING.match(text, word)
        if setting is None:
            continue
        name = text[_start_of_name(text, word) : setting.end(1)]
        value = text[setting.end() : setting.end() + ord(setting[2] or setting[3])]
        if is_surely_secret_name(name) and holds_secret(name, value):
            # A plain word such as `secret` may be followed by any other in a vocabulary.
            looks_secret = _looks_random if name.isalpha() else _looks_chosen
            if looks_secret(value) and " " not in value:
                return True
    return "://" in text and any(map(_looks_chosen, _PASSWORD.findall(text)))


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
        or any(map(_looks_chosen, _USER_AND_PASSWORD.findall(text)))
        or any(map(_looks_chosen, _passwords_of_commands(text)))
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
