"""Sound input is read rightly, and other input never crashes. For a longer run: `--hypothesis-profile=fuzz`."""

import contextlib
import copy
import email.parser
import io
import json
import os
import types
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.direct_url import ArchiveInfo, DirectUrl, DirInfo, VcsInfo
from packaging.requirements import Requirement

import nshenv
from nshenv._cli import record_view
from nshenv._code import output
from nshenv._probes import gpu, hardware, metadata, slurm
from nshenv._secrets.redaction import redact, redact_arguments
from nshenv._storage import documents
from nshenv._storage.requirements import as_requirements
from nshenv._storage.run import Run
from nshenv._workspace import export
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


@pytest.mark.slow
@given(text_from("n", "[", "]", "-", ",", " ", "0", "12", "[1-3]", "[1-999999]", "%s", "٣"))
def test_host_lists(text):
    hosts = value_or_our_error(slurm.expand_hosts, text) or []
    assert slurm.expand_hosts(",".join(hosts)) == hosts


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(1, 9)), min_size=1, max_size=4))
def test_task_counts(groups):
    text = ",".join(f"{count}(x{nodes})" if nodes > 1 else str(count) for count, nodes in groups)
    assert slurm.expand_counts(text) == [count for count, nodes in groups for _ in range(nodes)]


@given(text_from("2", "(x", ")", ",", "3(x4)", "999999999", "²"))
def test_damaged_task_counts_give_no_list_beyond_the_limit(text):
    assert len(value_or_our_error(slurm.expand_counts, text) or []) <= slurm.MAX_HOSTS


WORDS = st.text("aZ1.:;é<@ ", min_size=1, max_size=8).filter(str.strip)
FOLD = st.sampled_from([" ", "\n ", "\n\t"])
MARKERS = {
    "": False,
    "; os_name == 'nt'": False,
    "; platform_release == '6.1-extra'": False,
    "; extra == 'dev'": True,
    '; os_name == "nt" and extra == "dev"': True,
    "; ('dev' == extra)": True,
}
"""Each with whether it makes a requirement one for an extra."""


@st.composite
def metadata_files(draw):
    """The text of a METADATA, and those of its requirements that are for no extra."""
    names = draw(st.lists(st.sampled_from(["Summary", "Author", "Author-email", "License", "Name-Of"])))
    lines = [
        f"{draw(st.sampled_from([name, name.upper()]))}: {draw(WORDS)}{draw(FOLD)}Version: 0"
        for name in ("Name", "Version", *names)
    ]
    targets = st.sampled_from(["six", "a[extra] >=1, <2", "b @ https://example.invalid/b;extra.zip "])
    needed = []
    for target, marker in draw(st.lists(st.tuples(targets, st.sampled_from(list(MARKERS))), max_size=3)):
        lines.append(f"Requires-Dist: {(target + marker).strip().replace(' ', draw(FOLD))}")
        if not MARKERS[marker]:
            needed.append(target + marker)
    text = "\n".join([*draw(st.permutations(lines)), "", "Summary: no header", "Requires-Dist: nor-this"])
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))), needed


@given(metadata_files())
def test_package_metadata_is_read_as_the_standard_library_and_packaging_read_it(file):
    text, needed = file
    message, headers = email.parser.HeaderParser().parsestr(text), metadata.parse_headers(text.encode())

    def first_line(name):
        return message[name].splitlines()[0].strip() if name in message else None

    for name in ("name", "version", "summary", "license"):
        assert getattr(headers, name) == first_line(name)
    assert headers.author == (first_line("author") or first_line("author-email"))
    assert sorted(str(Requirement(item)) for item in headers.requires) == sorted(
        str(Requirement(item)) for item in needed
    )


@given(
    bytes_from(
        "Name: a\nVersion: 1\n",
        "Name:",
        "\n",
        "\r\n",
        " ",
        "Requires-Dist: ",
        ";",
        "extra",
        "License:",
        "[",
        "]",
    )
)
def test_damaged_package_metadata_gives_no_empty_value(data):
    if headers := value_or_our_error(metadata.parse_headers, data):
        assert headers.name and headers.version and "\n" not in headers.version
        assert all(headers.requires)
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


COMMIT_IDS = st.text("0123456789abcdef", min_size=40, max_size=40)


@given(
    st.builds(VcsInfo, vcs=st.sampled_from(["git", "hg", "svn"]), commit_id=COMMIT_IDS)
    | st.builds(DirInfo, editable=st.none() | st.booleans())
    | st.just(ArchiveInfo()),
    st.sampled_from(["", "token@", "me:p%40ss@"]),
    st.sampled_from([None, "libs/é"]),
)
def test_a_direct_url_that_packaging_wrote_is_read_without_its_login(info, login, subdirectory):
    url = "file:///my%20project" if isinstance(info, DirInfo) else "https://example.invalid/a@v1"
    key = {VcsInfo: "vcs_info", DirInfo: "dir_info", ArchiveInfo: "archive_info"}[type(info)]
    document = DirectUrl(url=url, subdirectory=subdirectory, **{key: info}).to_dict()
    document["url"] = url.replace("https://", f"https://{login}")
    system = getattr(info, "vcs", "git")
    assert metadata.parse_direct_url(json.dumps(document).encode()) == metadata.DirectURL(
        url=url if system == "git" else f"{system}+{url}",
        commit=getattr(info, "commit_id", None),
        subdirectory=subdirectory,
        editable=getattr(info, "editable", None) is True,
    )


@given(JSON)
def test_a_damaged_direct_url_is_refused_unless_it_has_an_address(document):
    origin = value_or_our_error(metadata.parse_direct_url, json.dumps(document).encode())
    assert origin is None or isinstance(document["url"], str)


# Names that look like the syntax around them, and one that is not UTF-8.
PATHS = st.lists(
    st.sampled_from(["a", "1", "u", "?", "#", " ", "\t", "\n", '"', "\\", "é", "\udcff"]),
    min_size=1,
    max_size=5,
).map("".join)
MODES = st.sampled_from(["000000", "100644", "100755", "120000", "160000"])


def as_git_prints(items):
    return os.fsencode("".join(f"{item}\0" for item in items))


@given(
    st.builds(
        types.SimpleNamespace,
        commit=st.none() | COMMIT_IDS,
        branch=st.sampled_from([None, "main", "a/é"]),
        is_at_upstream=st.booleans(),
        entries=st.dictionaries(PATHS, st.builds(output.StatusEntry, MODES, COMMIT_IDS, MODES), max_size=3),
        untracked=st.lists(PATHS, max_size=3),
    ),
    st.booleans(),
)
def test_git_status_in_the_form_of_gits_manual(status, has_conflicts):
    items = [
        f"# branch.oid {status.commit or '(initial)'}",
        f"# branch.head {status.branch or '(detached)'}",
        f"# branch.ab {'+0 -0' if status.is_at_upstream else '+? -?'}",
    ]
    changed = "1 MM N... {head_mode} in-index {mode} {head_id} in-index"
    unmerged = "u UU N... of-base {head_mode} theirs {mode} of-base {head_id} theirs"
    for path, entry in status.entries.items():
        items.append(f"{(unmerged if has_conflicts else changed).format(**entry._asdict())} {path}")
    items += [f"? {path}" for path in status.untracked]
    assert vars(output.parse_status(as_git_prints(items))) == vars(status)


@given(st.dictionaries(PATHS, st.tuples(MODES, COMMIT_IDS), max_size=3))
def test_gits_lists_of_paths_keep_any_name(index):
    listed = (f"h {mode} {object_id} 0\t{path}" for path, (mode, object_id) in index.items())
    assert output.parse_index(as_git_prints(listed)) == {
        path: (*entry, True, False) for path, entry in index.items()
    }
    assert output.parse_patched_paths(as_git_prints(f"1\t-\t{path}" for path in index)) == set(index)
    paths = {f"submodule.{number}.path": path for number, path in enumerate(index)}
    settings = [f"{key}\n{path}" for key, path in paths.items()] + [f"{key}\nlater" for key in paths]
    assert output.parse_settings(as_git_prints(settings)) == paths


@given(COMMIT_IDS, WORDS, text_from("commit ", "\n", "Z").map(str.strip), st.sampled_from(["Z", "+00:00"]))
def test_a_commit_keeps_any_message_and_has_one_spelling_of_utc(commit_id, author, message, zone):
    time = "2024-01-02T03:04:05"
    data = f"commit {commit_id}\n{author}\0{time}{zone}\0{message}\n\n".encode()
    assert output.parse_commit(data) == output.Commit(commit_id, author, f"{time}+00:00", message)


STATUS = ("# branch.oid a\0# branch.head b\0", "1 .M N... 1 2 3 a b c\0", "u ", "? ", "\0", " ", "\t", "\n")


@pytest.mark.parametrize("name", ["status", "settings", "index", "patched_paths"])
@given(bytes_from(*STATUS))
def test_git_output_that_is_cut_short_is_refused(name, data):
    parsed = value_or_our_error(getattr(output, f"parse_{name}"), data)
    assert parsed is None or data[-1:] in (b"", b"\0")


@given(bytes_from(f"commit {'a' * 40}\n", "\0", "\n"))
def test_other_output_is_never_taken_for_a_commit(data):
    commit = value_or_our_error(output.parse_commit, data)
    assert commit is None or data.startswith(f"commit {commit.id}\n".encode())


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
        for folder in hardware.folders(memberships, mounts, "memory")
    )
    found = value_or_our_error(hardware.parse_limit, limit)
    assert found is None or (limit.isdecimal() and found == int(limit))


@given(text_from("0", "1", "-1", ",", " ", "GPU-", "MIG-", "a", "9" * 30))
def test_visible_devices(setting):
    gpus = [{"uuid": f"GPU-{name}", "instances": {}} for name in "ab"]
    uuids = [device["uuid"] for device in gpu.visible(gpus, setting)]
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


@pytest.mark.slow
@given(damaged(SAMPLES) | JSON.map(json.dumps).map(str.encode) | st.binary(max_size=30))
def test_loading_and_using_records(data):
    Path("record.json").write_bytes(data)
    if (record := value_or_our_error(nshenv.load, "record.json")) is not None:
        assert type(record).model_validate_json(record.model_dump_json()) == record
        assert str(nshenv.diff(record, DATA / "formats/record-1.json"))
        run = Run.open(record)
        assert record_view.summary(run)
        value_or_our_error(as_requirements, run.document)
        value_or_our_error(export.as_conda, run)


@pytest.mark.slow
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
