"""No file with a credential is saved with a run or packed, unless its owner asks for that."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import nshenv
from leak_search import found_in, hub_token, made_up, wandb_key
from support import Venv, cli, commit, git, run, tree, wheel, write

TOKEN = hub_token("token")
PASSWORD = "%".join(["Tr0ub", "dor&3G"])
# Reads each file that it is given, and each file in a folder that it is given.
READER = """
    import pathlib, sys

    for path in map(pathlib.Path, sys.argv[1:]):
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                file.read_bytes()
"""


def record(**options):
    return nshenv.record_run("../run", skip=["python_packages", "hardware"], **options)


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    """Runs a script under `nshenv run`, with a Python that has no packages to restore."""
    python = Venv(tmp_path_factory.mktemp("leaks") / "venv").python
    return lambda *arguments, **options: cli("run", "-o", "../run", "--", python, *arguments, **options)


def restored_elsewhere(source, checkout, code_only=True):
    """Restore as someone does who does not have the checkout."""
    source = Path(source).resolve()
    os.chdir(checkout.parent)
    shutil.rmtree(checkout, ignore_errors=True)
    return nshenv.restore(source, f"from-{source.name}", code_only=code_only)


def held_back(left_out):
    return {item.partition(" (")[0] for item in left_out if "holds a credential" in item}


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    buffer = io.BytesIO()
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def names_held_back_of(files):
    """Record some files as a run's inputs, and return those that its pack leaves out."""
    commit(".", {".gitignore": "local"})
    write("local", files)
    record(inputs=[f"local/{name}" for name in files])
    return {name.removeprefix("local/") for name in held_back(nshenv.pack("../run", "../run.zip"))}


@pytest.mark.slow
def test_a_credential_is_found_in_any_archive_at_any_depth(repo):
    def archives(content):
        tar = tarred("conf/db.yaml", content)
        return {
            "a.tar": tar,
            "a.tgz": gzip.compress(tar),
            "a.tar.bz2": bz2.compress(tar),
            "a.tar.xz": lzma.compress(tar),
            "a.zip": zipped("b.zip", zipped("c.tar.gz", gzip.compress(tar))),
            "cut.tar.gz": gzip.compress(tar, compresslevel=0)[:-600],
        }

    secret = {f"secret/{name}": data for name, data in archives(f"password: {PASSWORD}".encode()).items()}
    plain = {f"plain/{name}": data for name, data in archives(b"layers: 2").items()}
    plain |= {"BZh.txt": b"BZh is no archive", "broken.xz": b"\xfd7zXZ\0 nor is this"}
    assert names_held_back_of(secret | plain) == set(secret)


@pytest.mark.slow
def test_a_password_with_no_digit_is_held_back_and_what_stands_in_for_one_is_not(repo):
    secret = {
        "a.yaml": "db:\n  password: hunter\n",
        "b.yaml": "password: opensesame  # of the lab\r\n",
        "c.json": '{"smtpPassword": "Rosebud!", "port": 25}',
        "d.py": 'connect(user="lab", password="MyDogSpot")',
        "e.sh": "export PGPASSWORD=swordfish\npsql\n",
        "f.xml": "<db><password>marmalade</password></db>",
        "h.sh": "python fetch.py --password MyDogSpot --lr 1",
        "g.ini": "[db]\npasswd = marmalade\n",
    }
    plain = {
        "compose.yaml": "POSTGRES_PASSWORD: postgres\nDB_PASSWORD: ${DB_PASSWORD}\npassword: *common\n",
        "schema.json": '{"password": "string", "new_password": "Password", "password_file": "private"}',
        "vocab.json": '{"password": 21201, "passwd": 1234567}',
        "client.py": 'connect(password=entered)\npassword = "prefix" + rest\nask("password: ", "silent")',
        "notes.txt": "Your password: something that you will remember\n",
        "job.sh": 'PASSWORD=$1\nPASSWORD="$entered"\npassword=$(cat file)\n',
    }
    assert names_held_back_of(secret | plain) == set(secret)


@pytest.mark.slow
def test_a_credential_is_found_in_the_commands_and_calls_that_take_one(repo):
    key, password = wandb_key("login"), made_up("login", 12) + "7"
    secret = {
        "a.ipynb": json.dumps({"cells": [{"source": [f"!wandb login {key}\n"]}]}),
        "b.sh": f"wandb login --relogin {key}",
        "c.py": f'os.system("wandb login {key}")',
        "Makefile": f"export WANDB_API_KEY ?= {key}",
        "d.sh": f"wget --user me --password {password} $URL",
        "e.sh": f"docker login -u me -p '{password}' $REGISTRY",
        "f.sh": f"sshpass -p {password} scp a b",
        "g.py": f'get(url, auth=("me", "{password}"))',
        "h.py": f"server.login('me@example.invalid', '{password}')",
        "i.py": f"# wandb key: {key}",
    }
    plain = {
        "job.sh": 'wandb login "$KEY"\nwandb login $1\ndocker login -u me --password-stdin\nsshpass -p "${PW}" ssh a',
        "README.md": "Run `wandb login` first, or `wandb login YOUR_KEY`. Give --password interactively.",
        "client.py": 'get(url, auth=("user", "password"))\nos.system(f"wandb login {key2}")\napi_key = value2',
    }
    assert names_held_back_of(secret | plain) == set(secret)


@pytest.mark.slow
def test_a_key_among_a_checkpoints_arguments_keeps_it_out_of_the_pack(repo, watch):
    key = wandb_key("saved")
    script = """
        import pickle, sys, zipfile
        arguments, word = {"lr": 0.1, "wandb_api_key": sys.argv[2]}, "Sunflower" + str(7)
        with zipfile.ZipFile("model.pt", "w") as archive:  # As torch.save does.
            archive.writestr("model/data.pkl", pickle.dumps({"args": arguments}, 2))
        pickle.dump({**dict.fromkeys(map(str, range(300))), "db_password": word}, open("args.pkl", "wb"), 3)
        pickle.dump({"api_key": None, "resnet50": 1}, open("plain.pkl", "wb"))
    """
    commit(repo, {"train.py": script, ".gitignore": "*.pt\n*.pkl"})
    watch("train.py", "--wandb_api_key", key)
    assert held_back(nshenv.pack("../run", "../run.zip")) == {"model.pt", "args.pkl"}
    assert found_in([key, "Sunflower7", "resnet50"], "../run", "../run.zip") == ["resnet50"]


@pytest.mark.slow
def test_a_pickles_words_and_ids_are_no_credentials(repo):
    pickles = {
        "secret.pkl": {"hub_token": made_up("pickled")},
        "vocabulary.pkl": ["password", "mp3player", "secret", "covid19"],
        "samples.pkl": {"token": wandb_key("sample"), "scene_token": wandb_key("scene")},
    }
    assert names_held_back_of({name: pickle.dumps(data) for name, data in pickles.items()}) == {"secret.pkl"}


@pytest.mark.slow
def test_each_file_in_a_folder_that_an_argument_names_is_judged_by_its_whole_path(repo, tmp_path, watch):
    commit(repo, {"train.py": READER, ".gitignore": "assets"})
    words = {"secrets/prod.yaml": "opensesame", "deep/.aws/config": "letmein", "notes.txt": "swordfish"}
    write(repo / "assets", {name: f"word: {word}" for name, word in words.items() if name != "notes.txt"})
    write(repo / "assets", {"rows.csv": "1,2", "secrets/__init__.py": "rows = 2"})
    (repo / "assets/notes.txt").symlink_to(write(tmp_path, {".netrc": "password swordfish"}) / ".netrc")
    watch("train.py", "assets/")
    assert held_back(nshenv.pack("../run", "../run.zip")) == {f"assets/{name}" for name in words}
    assert found_in(words.values(), "../run", "../run.zip") == []
    nshenv.pack("../run", "../whole.zip", inputs=[f"assets/{name}" for name in words])
    result = restored_elsewhere("../run.zip", repo, code_only=False)
    assert set(tree(result.code / "assets")) == {"rows.csv", "secrets/__init__.py"}
    assert not result.matches and "assets/secrets/prod.yaml" in "\n".join(result.notes)
    assert restored_elsewhere("whole.zip", repo, code_only=False).matches


@pytest.mark.slow
def test_an_ignored_file_that_the_run_read_is_left_out_and_named_if_it_holds_a_credential(repo, watch):
    secrets = {
        "hf_token.txt": ("{}\n", made_up(1)),
        "wandb_key.txt": ("{}\n", wandb_key(2)),
        "db.yaml": ('password: "{}"', PASSWORD),
        "logging.yaml": ("wandb: {{key: {}}}", wandb_key(3)),
        "server.xml": ("<db><password>{}</password></db>", made_up(4, 12) + "7"),
        "urls.txt": ("https://store.example.invalid/rows?sv=2024&sig={}%3D", made_up(5)),
        "logging.toml": ('[comet]\nproject = "a"\nkey = "{}"', made_up(6)),
        "site.xml": ("<name>fs.s3a.secret.key</name>\n<value>{}</value>", made_up(7)),
        "s3.csv": ("1,https://s3.example.invalid/a?X-Amz-Signature={}", wandb_key(8)),
        "db_password": ("{}\n", "opensesame"),
    }
    files = {name: form.format(secret) for name, (form, secret) in secrets.items()}
    files |= {"rows.jsonl.gz": gzip.compress(TOKEN.encode()), "more.zip": zipped("a/.netrc", "swordfish")}
    harmless = {"tokens.txt": "a\nb\n", "model.yaml": "eos_token: </s>\nloss: {key: val_loss}"}
    commit(repo, {"train.py": READER, ".gitignore": "local"})
    write(repo / "local", files | harmless)
    watch("train.py", *(f"local/{name}" for name in files | harmless))
    message = cli("pack", "../run", "-o", "../run.zip", status=1).stderr
    words = [TOKEN, "swordfish", *(secret for _, secret in secrets.values())]
    assert found_in(words, "local") == words
    assert found_in(words, "../run", "../run.zip") == []
    names, _, reason = message.partition(" (each: ")
    assert [name for name in files if f"local/{name}" not in names] == []
    assert reason.startswith("it holds a credential")
    result = restored_elsewhere("../run.zip", repo, code_only=False)
    assert set(tree(result.code / "local")) == set(harmless)
    assert [name for name in files if f"local/{name}" not in "\n".join(result.notes)] == []


def untracked(repo):
    write(repo, {"env.sh": f"export HF={TOKEN}\n"})
    return "env.sh"


def edited(repo):
    write(repo, {"train.py": f"login({TOKEN!r})\n"})
    return "train.py"


def committed(repo):
    commit(repo, {".env": f"HF_TOKEN={TOKEN}\n"})
    return ".env"


def staged(repo):
    git(repo, "add", untracked(repo))
    return "env.sh"


def in_a_submodule(repo):
    commit(repo / "lib", {"client.py": f"KEY = {TOKEN!r}\n", "plain.py": "plain"})
    commit(repo)
    return "lib/client.py"


def in_an_unpushed_commit(repo):
    git(repo, "clone", "--bare", ".", "../remote.git")
    git(repo, "remote", "add", "--fetch", "origin", repo.parent / "remote.git")
    commit(repo, {"job.sh": f"wandb login {TOKEN}\n"})
    return "job.sh"


def removed_by_an_edit(repo):
    commit(repo, {"train.py": f"login({TOKEN!r})\n"})
    write(repo, {"train.py": "login()\n"})
    return "train.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [untracked, edited, committed, staged, in_a_submodule, in_an_unpushed_commit, removed_by_an_edit]
)
def test_code_with_a_token_is_left_out_and_named_and_can_be_packed_on_purpose(repo, caplog, plant):
    name = plant(repo)
    write(repo, {"model.py": "layers = 2"})
    files = tree(repo)
    record()
    assert name in caplog.text
    assert held_back(nshenv.pack("../run", "../run.zip")) == {name}
    assert nshenv.pack("../run", "../whole.zip", inputs=name) == []
    for source in ("run", "run.zip"):
        result = restored_elsewhere(repo.parent / source, repo)
        assert found_in([TOKEN], source, result.code) == []
        assert not result.matches and name in "\n".join(result.notes)
        others = {path: file for path, file in files.items() if path != name}
        assert others.items() <= tree(result.code).items()
    whole = restored_elsewhere("whole.zip", repo)
    assert whole.matches and tree(whole.code) == files


@pytest.mark.slow
def test_a_script_with_no_repository_runs_and_is_packed_only_on_purpose(tmp_path, watch):
    script = f"import helper\nTOKEN = {TOKEN!r}\nprint(helper.LAYERS)\n"
    project = write(tmp_path / "project", {"train.py": script, "helper.py": "LAYERS = 2"})
    os.chdir(project)
    finished = watch("train.py")
    assert finished.stdout == "2\n" and "train.py" in finished.stderr
    assert held_back(nshenv.pack("../run", "../run.zip")) == {"train.py"}
    cli("pack", "../run", "-o", "../whole.zip", "--input", "train.py")
    assert found_in([TOKEN, "LAYERS = 2"], "../run", "../run.zip") == ["LAYERS = 2"]
    result = restored_elsewhere("../run.zip", project)
    assert not result.matches and "train.py" in "\n".join(result.notes)
    whole = restored_elsewhere("whole.zip", project)
    assert whole.matches and (whole.code / "train.py").read_text() == script


@pytest.mark.slow
def test_a_folder_that_is_added_to_a_pack_is_still_checked(repo):
    record()
    write(repo / "extra", {"rows.csv": "1", "login.txt": TOKEN})
    assert held_back(nshenv.pack("../run", "../run.zip", inputs="extra")) == {"extra/login.txt"}
    with pytest.raises(nshenv.NshenvError, match=r"absent\.csv.*no such file"):
        nshenv.pack("../run", "../other.zip", inputs="absent.csv")
    assert set(tree(restored_elsewhere("../run.zip", repo).code / "extra")) == {"rows.csv"}


@pytest.mark.slow
@pytest.mark.parametrize("has_remote", [False, True])
def test_the_saved_code_is_the_runs_own_tree_without_its_history(repo, has_remote):
    if has_remote:
        in_an_unpushed_commit(repo)
        os.remove("job.sh")
    commit(repo, {"login.py": f"KEY = {TOKEN!r}", "draft.txt": "a private draft"})
    git(repo, "commit", "--amend", "-m", "A private message")
    git(repo, "rm", "login.py", "draft.txt")
    last = commit(repo, {"model.py": "layers = 2"})
    files = tree(repo)
    record()
    assert nshenv.pack("../run", "../run.zip") == []
    assert found_in([TOKEN, "private draft", "private message"], "../run", "../run.zip") == []
    result = restored_elsewhere("../run", repo)
    assert result.matches and tree(result.code) == files and git(result.code, "rev-parse", "HEAD") == last


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program"), [("git-crypt", "rotate"), ("private", "transcrypt")])
def test_a_file_that_git_keeps_encrypted_is_never_saved_decrypted(repo, tmp_path, watch, name, program):
    stand_in = write(tmp_path, {program: "#!/bin/sh\nexec tr a-zA-Z n-za-mN-ZA-M\n"}) / program
    stand_in.chmod(0o755)
    for step in ("clean", "smudge"):
        git(repo, "config", f"filter.{name}.{step}", stand_in)
    first = {"lab/read.yaml": "patient: first", "lab/edited.yaml": "patient: second"}
    commit(repo, {".gitattributes": f"lab/** filter={name}", "train.py": READER, **first})
    write(repo, {"lab/edited.yaml": "patient: third", "lab/new.yaml": "patient: fourth"})
    assert "lab/edited.yaml, lab/new.yaml" in watch("train.py", "lab/read.yaml", "lab").stderr
    assert held_back(nshenv.pack("../run", "../run.zip")) == {*first, "lab/new.yaml"}
    nshenv.pack("../run", "../anonymous.zip", anonymous=True)
    patch = nshenv.CodeSnapshot("../frozen").path / ".nshenv"
    assert found_in(["patient"], "../run", "../run.zip", "../anonymous.zip", patch) == []


@pytest.mark.slow
def test_an_encrypted_file_is_known_behind_a_link_and_in_a_repository_that_git_cannot_open(repo, tmp_path):
    attributes = "*.yaml filter=git-crypt"
    commit(tmp_path / "private", {".gitattributes": attributes, "lab/a.yaml": "patient: first"})
    (repo / "linked").symlink_to(tmp_path / "private/lab")
    moved = {".git": "gitdir: /gone", "lab/.gitattributes": attributes, "lab/b.yaml": "patient: second"}
    write(tmp_path / "moved", {**moved, "rows.csv": "ordinary rows"})
    record(inputs=["linked/a.yaml", "../moved/lab/b.yaml", "../moved/rows.csv"])
    assert {Path(name).name for name in held_back(nshenv.pack("../run", "../run.zip"))} == {
        "a.yaml",
        "b.yaml",
    }
    assert found_in(["patient", "ordinary rows"], "../run.zip") == ["ordinary rows"]


@pytest.mark.slow
def test_the_pack_of_a_run_that_an_earlier_release_saved_is_checked_too(repo):
    write(repo, {"train.py": f"login({TOKEN!r})\n", "model.py": "layers = 2"})
    changes = record().git.changes_sha256
    # Its patch had every edit to a tracked file.
    git(repo, "add", "model.py")
    body = git(repo, "diff", "HEAD") + "\n"
    digest = hashlib.sha256(body.encode()).hexdigest()
    header = {"schema_version": 1, "changes_sha256": changes, "sha256": digest, "left_out": {}}
    Path("../run/environment.patch").write_text(f"# nshenv patch {json.dumps(header)}\n{body}")
    assert held_back(nshenv.pack("../run", "../run.zip")) == {"train.py"}
    assert found_in([TOKEN], "../run") and not found_in([TOKEN], "../run.zip")
    assert (restored_elsewhere("../run.zip", repo).code / "model.py").read_text() == "layers = 2"


@pytest.mark.slow
def test_a_filter_that_does_not_encrypt_holds_nothing_back(repo):
    git(repo, "config", "filter.storage.clean", "cat")
    commit(repo, {".gitattributes": "*.py filter=storage"})
    write(repo, {"train.py": "edited"})
    record()
    assert nshenv.pack("../run", "../run.zip") == []
    assert restored_elsewhere("../run.zip", repo).matches


@pytest.mark.slow
def test_a_snapshots_job_has_the_code_that_its_record_may_not_hold(repo, caplog):
    script = "import client, credentials, nshenv\nnshenv.record_run('../run', skip='python_packages')\n"
    write(repo, {"train.py": script, "client.py": f"KEY = {TOKEN!r}", "credentials.py": "WORD = 'swordfish'"})
    frozen = nshenv.CodeSnapshot("../frozen").path
    assert "client.py" in caplog.text
    run(sys.executable, "train.py", cwd=frozen, env={"PYTHONPATH": frozen / ".nshenv"})
    assert (frozen / "client.py").stat().st_mode & 0o077 == 0
    assert held_back(nshenv.pack("../run", "../run.zip")) == {"client.py"}
    assert found_in([TOKEN, "swordfish"], "../run", "../run.zip", frozen / ".nshenv") == []


@pytest.mark.slow
def test_a_local_package_is_packed_without_its_credentials(repo, tmp_path):
    files = {"net/__init__.py": "LAYERS = 2", "net/settings.py": f"KEY = {TOKEN!r}"}
    venv = Venv(tmp_path / "venv").install(wheel(tmp_path, "net", "1.0", files))
    nshenv.record_run("../run", python=venv.python)
    assert held_back(nshenv.pack("../run", "../run.zip")) == {"net/settings.py of net"}
    assert found_in([TOKEN, "LAYERS = 2"], "../run.zip") == ["LAYERS = 2"]


@pytest.mark.slow
def test_none_of_the_credentials_in_twenty_ordinary_places_is_in_the_run_or_its_pack(repo, tmp_path, watch):
    planted = {}

    def secret(place, make=made_up):
        return planted.setdefault(place, make(place))

    commit(repo, {"old.py": f"KEY = '{secret('history', hub_token)}'"})
    os.remove("old.py")
    notebook = {"cells": [{"source": [f'api_key = "{secret("notebook")}"']}]}
    commit(repo / "lib", {"client.py": f"password = '{secret('submodule')}'"})
    tracked = {
        ".gitignore": "local\n",
        ".env": f"WANDB_API_KEY={secret('.env', wandb_key)}\n",
        "Dockerfile": f"ENV OPENAI_API_KEY {secret('Dockerfile')}\n",
        "explore.ipynb": json.dumps(notebook),
        "requirements.txt": f"--index-url https://lab:{secret('index')}@index.example.invalid/simple\n",
        "conf/model.yaml": "layers: 2\n",
        "train.py": "import os, sys\nimport helper, read\nos.environ['WANDB_API_KEY']\nsys.exit(0)\n",
        "read.py": READER,
    }
    commit(repo, tracked)
    git(repo, "commit", "--amend", "-m", f"Log in with {secret('message', hub_token)}")
    git(repo, "remote", "add", "origin", f"https://lab:{secret('remote')}@git.example.invalid/project.git")
    uncommitted = {
        "conf/model.yaml": f"layers: 2\nhub_token: {secret('edit')}\n",
        "helper.py": f"HEADERS = {{'Authorization': 'Bearer {secret('module')}'}}\n",
        "job.sbatch": f"export HF_TOKEN={secret('job script')}\n",
        "env.ps1": f'$env:WANDB_API_KEY = "{secret("UTF-16")}"\r\n'.encode("utf-16"),
        "local/hf_token.txt": secret("token file"),
        "local/assets/secrets/prod.yaml": f"word: {secret('folder')}\n",
        "local/assets/rows.csv": "ordinary rows",
        "local/urls.txt": f"https://store.example.invalid/rows?sig={secret('signed URL')}\n",
        "local/backup.zip": zipped("site.ini", f"password = {secret('zip')}"),
        "../home/.aws/credentials": f"[default]\naws_secret_access_key = {secret('home')}\n",
        "../common/site.json": json.dumps({"client_secret": secret("outside")}),
    }
    write(repo, uncommitted)
    read = [".env", "conf/model.yaml", *(name for name in uncommitted if name.startswith(("local", "..")))]
    options = ["--token_hf", secret("argument"), f"--db=postgres://lab:{secret('URL')}@db.example.invalid/a"]
    variables = {
        "WANDB_API_KEY": secret("variable", wandb_key),
        "SLURM_JOB_ID": 1,
        "SLURM_JOB_NAME": secret("job name", hub_token),
    }
    watch("train.py", "local/assets", *read, *options, env=variables)
    nshenv.pack("../run", "../run.zip")
    nshenv.pack("../run", "../anonymous.zip", anonymous=True)
    nshenv.pack("../run.zip", "../copy.zip")
    words = list(planted.values())
    # The search does find what is there: all but the two arguments and the two variables.
    assert len(words) >= 20 and len(found_in(words, tmp_path)) == len(words) - 4
    result = restored_elsewhere("../run.zip", repo, code_only=False)
    found = found_in(words, "run", "run.zip", "anonymous.zip", "copy.zip", result.code)
    assert [place for place, word in planted.items() if word in found] == []
    assert found_in(["ordinary rows"], result.code) and (result.code / "read.py").exists()
