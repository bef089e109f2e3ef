"""Lists of packages and pasted reports, as their tools wrote them and as people save them."""

import json
import sys
import textwrap
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, UV, Venv, changed, cli, commit, pyproject, run, wheel, write

TOOLS = DATA / "tools"
LISTS = ["pip-freeze.txt", "pip-list.json", "requirements_frozen.txt", "requirements_frozen-1.txt"]
TEXTS = [
    "pip-freeze.txt",
    "requirements_frozen.txt",
    "collect_env.txt",
    "conda-export.yml",
    "pylock.toml",
    "uv.lock",
]
FROM_GIT = "96df86d77957c46e668604df7cfc6a798070c09a"


def ours(**changes):
    """The virtualenv of the samples, as nshenv records it."""
    versions = {"six": "1.16.0", "typing-extensions": "4.16.0", "packaging": "26.4", "pip": "26.3.1"}
    versions |= {"setuptools": "84.2.1", "wheel": "0.48.0", "edproj": "1.5", "plainproj": "1.5"}
    packages = {name: {"version": version} for name, version in versions.items()}
    packages["gitproj"] = {"version": "1.5", "commit": FROM_GIT}
    packages["edgitproj"] = {
        "version": "1.5",
        "git": {"commit_hash": "bf43616814522e7043870d107042034c1cd3ec5f"},
    }
    packages = {name: item for name, item in (packages | changes).items() if item}
    return EnvironmentConfig(schema_version=2, python_version="3.11.7", python_packages=packages, seed=1)


def text_as_record(text):
    return nshenv.load(write(".", {"list.txt": text}) / "list.txt")


@pytest.mark.parametrize("name", LISTS)
def test_a_whole_list_shows_each_real_change_and_no_other(name):
    nshenv.save(nshenv.load(TOOLS / name), "converted.json")
    for source in (TOOLS / name, "converted.json"):
        assert changed(nshenv.diff(source, ours())) == {}
        nshenv.check(source, ours())
        other = ours(six={"version": "1.17.0"}, packaging=None, late={"version": "1"})
        assert changed(nshenv.diff(source, other)) == {
            "python_packages.late.version": [None, "1"],
            "python_packages.packaging.version": ["26.4", None],
            "python_packages.six.version": ["1.16.0", "1.17.0"],
        }


@pytest.mark.parametrize(
    "name", ["pip-freeze.txt", "uv-freeze.txt", "requirements_frozen.txt", "pylock.toml"]
)
def test_the_commit_of_an_install_from_git_counts(name):
    found = nshenv.diff(TOOLS / name, ours(gitproj={"version": "1.5", "commit": "f" * 40}), only="*.gitproj")
    assert changed(found) == {"python_packages.gitproj.commit": [FROM_GIT, "f" * 40]}


def test_a_package_without_a_version_is_said_to_be_not_compared():
    found = nshenv.diff(TOOLS / "conda-freeze.txt", TOOLS / "conda-freeze.txt")
    assert not found and "python_packages.toolz.version" in str(found)


@pytest.mark.network
def test_each_installers_list_passes_in_its_own_environment(tmp_path):
    write("folder", {"pyproject.toml": pyproject("named-otherwise")})
    commit("folder")
    venv = Venv(tmp_path / "venv").add("small", "1.0").install("-e", "folder", wheel("w", "byurl", "2.0"))
    nshenv.save(venv.capture(), "record.json")
    pip = [sys.executable, "-m", "pip", "--python", venv.python]
    commands = [
        [UV, "pip", "freeze", "-p", venv.python],
        [UV, "pip", "list", "-p", venv.python],
        [*pip, "freeze"],
        [*pip, "list"],
        [*pip, "list", "--format", "json"],
    ]
    for text in [*(run(*command).stdout for command in commands), cli("export", "record.json").stdout]:
        assert set(text_as_record(text).python_packages) == {"small", "byurl", "named-otherwise"}
        assert text_as_record(text).python_packages["byurl"].version == "2.0"
        cli("check", "list.txt", "--python", venv.python)
    assert "3 installed" in cli("show", "-", input=text).stdout


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# As of Monday\n\n{text}\n\n".encode(),
        lambda text: f"It broke, voilà. Python version: 3.9\n\n```text\n{text}```\nThanks!".encode("cp1252"),
        lambda text: f"Alex wrote:\n> ```\n{textwrap.indent(text, '> ')}> ```\n".encode(),
    ],
    ids=["BOM", "PowerShell", "comment", "fenced", "quoted"],
)
def test_text_as_people_save_it_gives_the_same_record(name, saved):
    Path("pasted.md").write_bytes(saved((TOOLS / name).read_text()))
    assert nshenv.load("pasted.md") == nshenv.load(TOOLS / name)


@pytest.mark.parametrize("name", ["pip-list.json", "pylock.toml", "conda-export.yml", "uv-freeze.txt"])
def test_fences_and_colours_under_the_files_own_name(name):
    text = (TOOLS / name).read_text()
    Path(name).write_text(f"```\n\x1b[1m{text[:2]}\x1b[0m{text[2:]}\n```\n")
    assert nshenv.load(name) == nshenv.load(TOOLS / name)


def test_a_requirements_file_that_is_no_freeze():
    record = text_as_record("""
        --extra-index-url https://example.invalid/simple
        Six[extra] == 1.16.0  # pinned
        idna==3.7 \\
            --hash=sha256:00
        colorama==0.4; os_name == "nt"
        numpy>=1.20
        private @ https://me:hunter2secret@example.invalid/private-1.0%2Bcpu-py3-none-any.whl
    """)
    versions = {name: item.version for name, item in record.python_packages.items()}
    assert versions == {"six": "1.16.0", "idna": "3.7", "colorama": None, "numpy": None, "private": "1.0+cpu"}
    assert "hunter2" not in record.model_dump_json()
    assert changed(nshenv.diff(record, ours(private={"version": "1.0+cpu"}))) == {
        "python_packages.idna.version": ["3.7", None],
        "python_packages.numpy.version": ["(some version)", None],
    }


@pytest.mark.network
def test_a_check_names_what_a_list_leaves_open_and_misses_no_absent_package(caplog):
    write(".", {"range.txt": "-r base.txt\nsix>=1.18\npackaging==26.4", "bare.txt": "six==1.16.0\nrequests"})
    nshenv.check("range.txt", ours())
    assert "python_packages.six.version (expected), the packages that it does not list" in caplog.text
    with pytest.raises(nshenv.MismatchError, match=r"requests.version: \(some version\) -> \(none\)"):
        nshenv.check("bare.txt", ours())
    nshenv.check("bare.txt", ours(), ignore="python_packages.requests")


def test_an_editable_is_never_named_after_its_folder():
    found = nshenv.diff(TOOLS / "pip-freeze.txt", TOOLS / "uv-freeze.txt")
    assert not found and "the packages that it does not list (uv-freeze)" in found.not_compared
    write("old", {"setup.py": "", "src/by_setup.egg-info/PKG-INFO": ""})
    assert list(text_as_record(f"-e {Path('old').absolute().as_uri()}").python_packages) == ["by-setup"]


def test_a_table_that_was_cut_or_is_of_outdated_packages_is_partial():
    head = "Package Version{}\n------- ------- ---\nsix     1.16.0\n"
    assert nshenv.diff(text_as_record(head.format("") + "\n[notice] A new pip is out\n"), ours())
    for text in (head.format(" Latest"), head.format("") + "...\nwheel   0.48.0\n"):
        assert not nshenv.diff(text_as_record(text), ours())


@pytest.mark.network
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("six==1.16.0\nnumpy 2.0 please\n", "this line is not a valid requirement: 'numpy 2.0 please'"),
        ("torch>=2\nnumpy\n", "what to ask pip for"),
        ("Dear all,\nit broke.\n", "nor is it the output of pip freeze"),
        ("name: x\ndependencies:\n  - python=3.11\n  - numpy=1.26\n", "what to ask conda for"),
        ('lock-version = "9.0"\ncreated-by = "x"\npackages = []\n', "not a valid pylock"),
        ('[{"name": "libffi", "version": "3.7", "channel": "conda-forge"}]', "holds no environment record"),
        (
            "PyTorch version: 1\nIs debug build: No\n\nPyTorch version: 2\nIs debug build: No",
            "several reports",
        ),
    ],
)
def test_what_would_be_misread_is_refused(text, message):
    with pytest.raises(nshenv.NshenvError, match=message):
        text_as_record(text)


@pytest.mark.network
def test_conda_exports():
    first, second = (nshenv.load(TOOLS / name) for name in ("conda-export.yml", "micromamba-export.yml"))
    assert (first.python_version, first.conda.packages["toolz"].build) == ("3.11.17", "pyh5ded981_0")
    assert (second.conda.name, second.python_packages["six"].version) == (None, "1.16.0")
    assert not nshenv.diff(first, second) and not nshenv.diff(first, TOOLS / "conda-freeze.txt")
    lines = (TOOLS / "conda-export.yml").read_text().replace("toolz=1.2.0", "toolz=1.3.0").splitlines()
    without_builds = text_as_record(
        "\n".join("=".join(line.split("=")[: 2 + ("==" in line)]) for line in lines)
    )
    assert changed(nshenv.diff(first, without_builds)) == {"conda.packages.toolz.version": ["1.2.0", "1.3.0"]}
    more = text_as_record(
        (TOOLS / "conda-export.yml").read_text().replace("six==", "idna==3.7\n      - six==")
    )
    assert changed(nshenv.diff(first, more)) == {"python_packages.idna.version": [None, "3.7"]}


def test_a_lock_with_markers_and_upload_times():
    text = (
        (TOOLS / "pylock.toml")
        .read_text()
        .replace('name = "six"', 'name = "six"\nmarker = "os_name == \'nt\'"')
    )
    text = text.replace('any.whl"\nurl', 'any.whl"\nupload-time = 2024-01-01T00:00:00Z\nurl')
    record = nshenv.load(write(".", {"pylock.toml": text}) / "pylock.toml")
    assert (record.python_packages["six"].version, record.python_packages["typing-extensions"].version) == (
        None,
        "4.16.0",
    )


def test_a_collect_env_report_lists_only_some_packages_and_the_systems_cuda():
    record = nshenv.load(TOOLS / "collect_env.txt")
    assert (record.torch.version, record.hardware.cuda.version, record.linux.libc) == (
        "2.13.0+cpu",
        None,
        "glibc 2.36",
    )
    same = json.loads(record.model_dump_json()) | {
        "not_recorded": [],
        "python_version": "3.11.7 (another build)",
    }
    same["python_packages"] |= {"six": {"version": "1.16.0"}}
    for pair in ((record, EnvironmentConfig(**same)), (EnvironmentConfig(**same), record)):
        assert not nshenv.diff(*pair) and "the packages that it does not list" in str(nshenv.diff(*pair))

    def with_gpus(name, count, cuda):
        text = (
            (TOOLS / "collect_env.txt").read_text().replace("PyTorch: Could not collect", f"PyTorch: {cuda}")
        )
        gpus = "".join(f"\nGPU {index}: {name}" for index in range(count))
        return text_as_record(text.replace("configuration: Could not collect", f"configuration: {gpus}"))

    found = nshenv.diff(with_gpus("NVIDIA A100", 8, "12.1"), with_gpus("NVIDIA H100", 1, "12.4 (I think)"))
    assert changed(found) == {
        "hardware.cuda.version": ["12.1", "12.4"],
        "hardware.gpus.0.name": ["NVIDIA A100", "NVIDIA H100"],
    }
    assert "hardware.gpu_count (record 1)" in found.not_compared


def report(*replacements):
    text = (TOOLS / "collect_env.txt").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return text


def test_a_collect_env_report_of_a_cpu_with_two_sorts_of_core():
    text = report(("Model name: ", "Model name: Cortex-X925\nModel name: "))
    assert text_as_record(text).hardware.cpu_model == "Cortex-X925"
    with pytest.raises(nshenv.NshenvError, match="several reports"):
        text_as_record(text + report())


@pytest.mark.parametrize(
    "lines",
    [
        "ROCM used to build PyTorch: {}",
        "ROCm SDK used to build PyTorch: 7.2.0\nHIP used to build PyTorch: {}",
    ],
)
def test_a_collect_env_report_gives_hips_version_under_either_label(lines):
    gpu = ("configuration: Could not collect", "configuration: AMD Instinct MI300X (gfx942:sramecc+:xnack-)")
    with_hip, without = (
        text_as_record(report(("ROCM used to build PyTorch: N/A", lines.format(version)), gpu))
        for version in ("7.2.26015", "N/A")
    )
    assert changed(nshenv.diff(with_hip, without)) == {"hardware.cuda.hip_version": ["7.2.26015", None]}
    assert with_hip.hardware.gpus[0].name == "AMD Instinct MI300X"


def conda_export(*specs):
    lines = "".join(
        f"  - {spec}\n" for spec in ("python=3.11.7=h955ad1f_0", "tzdata=2024a=h04d1e81_0", *specs)
    )
    return (
        write(".", {"env.yml": f"name: x\nchannels: [pytorch, nvidia, defaults]\ndependencies:\n{lines}"})
        / "env.yml"
    )


def test_an_export_of_a_conda_export_keeps_its_channels():
    exported = cli("export", conda_export("pytorch=2.1.0=py3.11_cuda12.1_0"), "--format", "conda").stdout
    assert 'channels:\n  - "pytorch"\n  - "nvidia"\n  - "defaults"\ndependencies' in exported


@pytest.mark.parametrize("more", [[], ["pip: [six==1.16.0]"]])
def test_condas_python_packages_are_compared_with_pips(more):
    theirs = text_as_record(report(("[conda]", "[pip3] tzdata==2025.2\n[conda]")))
    same = conda_export("pytorch=2.13.0=cpu_mkl_py311h1_100", "torchmetrics=1.9.0=pyhd8ed1ab_0", *more)
    assert changed(nshenv.diff(same, theirs)) == {}
    other = conda_export("pytorch=2.1.0=py3.11_cuda12.1_0", "torchmetrics=1.0.0=pyhd8ed1ab_0", *more)
    assert changed(nshenv.diff(other, theirs)) == {
        "python_packages.torch.version": ["2.1.0", "2.13.0+cpu"],
        "python_packages.torchmetrics.version": ["1.0.0", "1.9.0"],
    }


@pytest.mark.parametrize("start", ["", "six==1.16.0\n", "-e .\nsix==1.16.0\n"])
def test_pins_under_a_marker_are_compared(start):
    def pinned(*versions):
        lines = (
            f"nvidia-cudnn-cu12=={version} ; sys_platform == 'os{n}'\n" for n, version in enumerate(versions)
        )
        return text_as_record(start + "".join(lines))

    path = "python_packages.nvidia-cudnn-cu12.version"
    assert changed(nshenv.diff(pinned("9.1.0.70"), pinned("9.5.1.17"))) == {path: ["9.1.0.70", "9.5.1.17"]}
    assert changed(nshenv.diff(pinned("8", "9.1"), pinned("8", "9.5"))) == {path: ["8 or 9.1", "8 or 9.5"]}
    assert not nshenv.diff(pinned("8", "9.1"), pinned("8", "9.1"))
    assert path not in changed(nshenv.diff(pinned("9.1"), ours()))


def test_a_marker_that_may_have_failed_makes_no_difference_to_a_partial_list():
    assert not nshenv.diff(text_as_record("pip>=20\nsix==1.0; python_version < '3'"), ours())


def test_a_uv_lock_is_compared_with_any_environment_that_it_may_give():
    def differences(**versions):
        versions = {"demo": "1.0", "six": "1.16.0", "python-dateutil": "2.9.0.post0"} | versions
        packages = {name: {"version": version} for name, version in versions.items() if version}
        return changed(
            nshenv.diff(TOOLS / "uv.lock", EnvironmentConfig(schema_version=3, python_packages=packages))
        )

    assert differences(idna="3.6") == differences(idna="3.7", colorama="0.4.6", iniconfig="2.0") == {}
    assert differences(idna="3.8", iniconfig="2.1", six=None, late="1") == {
        "python_packages.idna.version": ["3.6 or 3.7", "3.8"],
        "python_packages.iniconfig.version": ["2.0.0", "2.1"],
        "python_packages.late.version": [None, "1"],
        "python_packages.six.version": ["1.16.0", None],
    }


def test_the_two_forms_of_conda_list():
    header = "# $ conda create --name <env> --file <this file>\n# platform: linux-64\n"
    listed = text_as_record(header + "python=3.11.7=h955ad1f_0\nsix=1.16.0=pypi_0\n")
    assert (listed.python_version, list(listed.conda.packages)) == ("3.11.7", ["python"])
    assert listed.python_packages["six"].version == "1.16.0"
    channel = "https://example.invalid/main/linux-64"
    explicit = text_as_record(f"{header}@EXPLICIT\n{channel}/python-3.11.7-h955ad1f_1.conda#0a1b\n")
    assert explicit.conda.packages["python"].channel == channel
    assert changed(nshenv.diff(listed, explicit)) == {
        "conda.packages.python.build": ["h955ad1f_0", "h955ad1f_1"]
    }
