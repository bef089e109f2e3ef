"""Any input gives a value or our own error. For a longer run, add `--hypothesis-profile=fuzz`."""

import contextlib
import copy
import io
import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nshenv
from nshenv._cli import record_view
from nshenv._git import output
from nshenv._probes import cgroup, metadata, visible_devices
from nshenv._reproduce import export
from nshenv._storage import documents
from nshenv._storage.save import to_json
from nshenv._system import hostlist
from nshenv._system.redaction import redact, redact_arguments
from support import DATA


def text_from(*pieces):
    """Text that is mostly a format's own pieces, and so gets past its first check."""
    return st.lists(st.sampled_from(pieces) | st.sampled_from(pieces) | st.text(max_size=3), max_size=25).map(
        "".join
    )


def bytes_from(*pieces):
    return text_from(*pieces).map(str.encode) | st.binary(max_size=60)


def value_or_our_error(parse, *arguments):
    with contextlib.suppress(nshenv.NshenvError):
        return parse(*arguments)


@given(text_from("n", "[", "]", "-", ",", " ", "0", "12", "[1-3]", "[1-999999]", "%s", "٣"))
def test_host_lists(text):
    hosts = value_or_our_error(hostlist.expand_hosts, text) or []
    assert hostlist.expand_hosts(",".join(hosts)) == hosts


@given(text_from("2", "(x", ")", ",", "3(x4)", "999999999", "²"))
def test_task_counts(text):
    assert all(count >= 0 for count in value_or_our_error(hostlist.expand_counts, text) or [])


@given(
    bytes_from(
        "Name: a\n", "Version: 1\n", "\n", "\r\n", " ", "Requires-Dist: ", ";", "extra", "License:", "[", "]"
    )
)
def test_package_metadata(data):
    if headers := value_or_our_error(metadata.parse_headers, data):
        assert headers.name and headers.version and "\n" not in headers.version
    assert all(metadata.parse_egg_requirements(data))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | text_from("\ud800", "\0", "a==1", "..", "file:"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["url", "vcs_info", "dir_info", "vcs", "version", "git", "*", ""]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


@given(JSON)
def test_direct_urls(document):
    origin = value_or_our_error(metadata.parse_direct_url, json.dumps(document).encode())
    assert origin is None or isinstance(origin.url, str)


STATUS = ("# branch.oid a\0# branch.head b\0", "1 .M N... 1 2 3 a b c\0", "u ", "? ", "\0", " ", "\t", "\n")


@pytest.mark.parametrize("name", ["status", "commit", "settings", "index", "patched_paths"])
@given(bytes_from(*STATUS, f"commit {'a' * 40}\n"))
def test_git_output(name, data):
    parsed = value_or_our_error(getattr(output, f"parse_{name}"), data)
    assert isinstance(parsed, output.Status | output.Commit | dict | set | None)


@given(
    text_from("0::", "4:memory:", "/", "..", "a", "\n"),
    text_from(
        "1 2 0:3 / /m rw - cgroup2 x rw\n", "1 2 3 /a /m", " r - cgroup x memory", "\\040", "\\777", "\n"
    ),
    text_from("max", "-1", "9", " ", "²"),
)
def test_cgroup_files(memberships, mounts, limit):
    assert all(
        ".." not in Path(folder).parts or ".." in mounts
        for folder in cgroup.folders(memberships, mounts, "memory")
    )
    assert (value_or_our_error(cgroup.parse_limit, limit) or 0) >= 0


@given(text_from("0", "1", "-1", ",", " ", "GPU-", "MIG-", "a", "9" * 30))
def test_visible_devices(setting):
    gpus = [{"uuid": f"GPU-{name}", "instances": {}} for name in "ab"]
    uuids = [device["uuid"] for device in visible_devices.visible(gpus, setting)]
    assert len(set(uuids)) == len(uuids)


PASSWORD_PARTS = st.text("abcXYZ019@:/#?%+=-_.!", max_size=6)


@given(
    text_from("://", "@", ":", "--token", "=", " ", '"', "key"),
    st.sampled_from(["https", "git+ssh", "s3"]),
    PASSWORD_PARTS,
    PASSWORD_PARTS,
)
def test_redaction(noise, scheme, before, after):
    assert len(redact_arguments(noise.split(" "))) == len(noise.split(" "))
    assert "SECRET" not in redact(f"{noise} {scheme}://user:x{before}SECRET{after}@host/x")


SAMPLES = [
    json.loads(path.read_text())
    for path in [*sorted((DATA / "foreign").iterdir()), DATA / "formats/record-1.json"]
]


@st.composite
def damaged(draw, samples):
    document = node = copy.deepcopy(draw(st.sampled_from(samples)))
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and draw(st.integers(0, 3))):
            break
        node = node[key]
    if draw(st.integers(0, 5)):
        node[key] = draw(JSON)
    else:
        del node[key]
    return json.dumps(document).encode()


@given(damaged(SAMPLES) | JSON.map(json.dumps).map(str.encode) | st.binary(max_size=30))
def test_loading_and_using_records(data):
    Path("record.json").write_bytes(data)
    if (record := value_or_our_error(nshenv.load, "record.json")) is not None:
        assert type(record).model_validate_json(to_json(record)) == record
        assert record_view.summary(record)
        assert str(nshenv.diff(record, DATA / "formats/record-1.json"))
        for use in (export.as_requirements, export.as_conda):
            value_or_our_error(use, record)


@given(damaged([json.loads((DATA / "formats/lock-1.json").read_text())]))
def test_a_damaged_lock_never_passes_another_environment(data):
    Path("env.lock").write_bytes(data)
    with pytest.raises(nshenv.NshenvError):
        nshenv.check("env.lock", nshenv.EnvironmentConfig(python_version="2.7"))


@given(
    bytes_from("X", "\r\0\0\0", "nshenv_record", "q\0", ".", "c", "\n", "S'", "I", "L"),
    st.integers(0, 300),
    st.binary(max_size=2),
)
def test_checkpoints(pickled, position, damage):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    data = buffer.getvalue()
    Path("a.ckpt").write_bytes(data[:position] + damage + data[position + len(damage) :])
    with pytest.raises(nshenv.NshenvError, match=r"a\.ckpt"):
        nshenv.load("a.ckpt")


@given(st.integers(95, 105), text_from("[", "]", "{", '"', "\\"), st.booleans())
def test_nesting_is_limited_to_100_levels_whatever_the_strings_hold(depth, text, has_siblings):
    document = text
    for level in range(depth):
        document = {text: document} if level % 2 else [*([[]] if has_siblings and level else []), document]
    assert value_or_our_error(documents.parse, json.dumps(document).encode()) == (
        document if depth <= 100 else None
    )
