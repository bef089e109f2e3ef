"""The native library changes nothing for the programs that it is loaded into, and what escapes it is named."""

import os
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, Venv, cli, run, skip_for_want_of, write
from watching import watched

pytestmark = pytest.mark.slow

LIBRARY = Path(nshenv.__file__).parent / "_observer/libnshenv.so"
CAT = r"""
    #include <stdio.h>
    int main(int count, char **names) { printf("%c\n", fgetc(fopen(names[1], "r"))); return 0; }
"""
# It opens files in 64 threads and in a signal handler on a small stack, and starts `cat` in every way.
BUSY = r"""
    #define _GNU_SOURCE
    #include <errno.h>
    #include <fcntl.h>
    #include <pthread.h>
    #include <signal.h>
    #include <spawn.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <sys/time.h>
    #include <sys/wait.h>
    #include <unistd.h>
    static int wrong;
    static void handle(int number) { int error = errno; close(open("handler.txt", O_RDONLY)); errno = error; }
    static void *work(void *number) {
        char name[32];
        for (int round = 0; round < 200; round++) {
            sprintf(name, "%s/%ld", round % 2 ? "even" : "odd", (long)number / 2);
            errno = 77;
            int descriptor = open(name, O_RDONLY);
            wrong += descriptor < 0 || errno != 77;
            close(descriptor);
            wrong += open("missing", O_RDONLY) != -1 || errno != ENOENT;
        }
        if (!number && !fork()) _exit(execlp("cat", "cat", "forked.txt", NULL));
        return NULL;
    }
    int main(void) {
        stack_t stack = {malloc(16384), 0, 16384};
        sigaltstack(&stack, NULL);
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
        raise(SIGALRM);
        pthread_t threads[64];
        for (long number = 0; number < 64; number++) pthread_create(&threads[number], NULL, work, (void *)number);
        for (int number = 0; number < 64; number++) pthread_join(threads[number], NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
        wait(NULL);
        if (!vfork()) _exit(execle("/bin/cat", "cat", "vforked.txt", NULL, (char *[]){NULL}));
        wait(NULL);
        pid_t child;
        posix_spawnp(&child, "cat", NULL, NULL, (char *[]){"cat", "spawned.txt", NULL}, NULL);
        wait(NULL);
        printf("%d wrong, next descriptor %d\n", wrong + system("cat system.txt"), dup(0));
    }
"""


def compiled(source, name, *flags, compiler="gcc"):
    write("../build", {"source.c": source})
    run(compiler, "../build/source.c", "-o", name, *flags)
    return os.path.abspath(name)


def same_as_bare(*command, **options):
    bare = run(*command, **options)
    record, finished = watched(*command, **options)
    assert (finished.stdout, finished.stderr) == (bare.stdout, bare.stderr)
    return record


def test_it_needs_nothing_newer_than_glibc_2_17():
    assert max(map(int, re.findall(rb"GLIBC_2\.([0-9]+)", LIBRARY.read_bytes()))) <= 17


def test_threads_a_signal_handler_fork_vfork_and_posix_spawn(repo):
    files = [f"{name}.txt" for name in ("handler", "forked", "vforked", "spawned", "system")]
    write(
        repo,
        {name: name for name in files} | {f"{half}/{n}": "" for half in ("even", "odd") for n in range(32)},
    )
    record = same_as_bare(compiled(BUSY, "busy", "-pthread"))
    assert set(record.inputs) == {
        "busy",
        *files,
        *(f"{half}/{n}" for half in ("even", "odd") for n in range(32)),
    }
    assert record.run.unseen == []


def test_a_static_program_runs_and_is_named_and_is_not_rerun_beside_the_original(repo):
    write(repo, {"rows.txt": "1"})
    compiled(CAT, "reader", "-static")
    record = same_as_bare("sh", "-c", "PATH=. reader rows.txt")
    assert (record.run.escaped, list(record.inputs)) == (["reader"], ["reader"])
    assert "reader escaped the watch (it is linked statically)" in str(nshenv.diff(record, record))
    assert "reader, which cannot be held back" in cli("rerun", "../run", "../again", "-y", status=2).stderr


@pytest.mark.parametrize("sort", ["musl", "sanitized", "fortified"])
def test_programs_of_other_builds_are_watched(repo, sort):
    if sort == "musl" and not shutil.which("musl-gcc"):
        skip_for_want_of("musl-gcc")
    write(repo, {"rows.txt": "1"})
    flags = {"musl": [], "sanitized": ["-fsanitize=address"], "fortified": ["-O2", "-D_FORTIFY_SOURCE=2"]}
    program = compiled(CAT, "reader", *flags[sort], compiler="musl-gcc" if sort == "musl" else "gcc")
    assert "rows.txt" in same_as_bare(program, "rows.txt").inputs


def test_another_preload_and_an_empty_environment(repo):
    other = r"""
        #include <dlfcn.h>
        #include <string.h>
        int open(const char *path, int flags, int mode) {
            int (*next)(const char *, int, int) = dlsym((void *)-1, "open");
            return next(strcmp(path, "alias") ? path : "a.txt", flags, mode);
        }
    """
    library = compiled(other, "../other.so", "-shared", "-fPIC")
    job = (
        f"LD_PRELOAD={library} cat alias; env -i env; env -i A=1 sh -c 'cat b.txt; {sys.executable} train.py'"
    )
    write(repo, {"a.txt": "a", "b.txt": "b", "c.txt": "c"})
    write(
        repo,
        {"train.py": "import os, random; random.seed(1); print(open('c.txt').read(), sorted(os.environ))"},
    )
    record = same_as_bare("sh", "-c", job)
    assert (list(record.inputs), record.run.seeds, record.run.unseen) == (
        ["a.txt", "b.txt", "c.txt"],
        {"random": 1},
        [],
    )
    around = same_as_bare("cat", "alias", env={"LD_PRELOAD": library})
    assert (list(around.inputs), around.environment_variables["LD_PRELOAD"]) == (["a.txt"], library)


def test_a_library_still_finds_those_beside_it(repo):
    os.mkdir("../lib")
    compiled("int value(void) { return 7; }", "../lib/libvalue.so", "-shared", "-fPIC")
    loader = """
        #include <dlfcn.h>
        int found(void) { return !!dlopen("libvalue.so", RTLD_NOW); }
    """
    compiled(loader, "../lib/libloader.so", "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN")
    record, finished = watched(script="import ctypes; print(ctypes.CDLL('../lib/libloader.so').found())")
    assert (finished.stdout, list(record.run.libraries)) == ("1\n", ["libloader.so", "libvalue.so"])


def test_a_full_disk_and_a_limit_on_file_sizes_cost_only_the_watch(repo, small_disk):
    write(repo, {"rows.txt": "1"})
    job = f"""
        cat /dev/zero > {small_disk}/full 2> /dev/null
        for n in $(seq 40); do cat rows.txt; done; rm {small_disk}/full
    """
    full, finished = watched("sh", "-c", job, folder=small_disk / "run")
    assert finished.stdout == "1" * 40

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))

    limited = same_as_bare(sys.executable, "-B", "-c", "print(open('rows.txt').read())", preexec_fn=limit)
    for record in (full, limited):
        assert "could not write to the watch's log" in record.run.unseen[0]


@pytest.mark.parametrize("value", ["${PYTHONPATH:-src}", "$PYTHONPATH:src", "src"])
def test_a_script_may_set_pythonpath_in_any_way_and_a_lock_is_still_checked(repo, tmp_path, value):
    venv = Venv(tmp_path / "venv")
    write(repo, {"src/net.py": "", "train.py": "import net, os; print(os.environ['PYTHONPATH'])"})
    command = ["sh", "-c", f"export PYTHONPATH={value}; {venv.python} train.py"]
    os.environ.pop("PYTHONPATH", None)
    record = same_as_bare(*command)
    assert (list(record.run.sources), record.run.unseen) == (["src/net.py", "train.py"], [])
    if value == "src":
        cli("lock", "../env.lock", "--python", venv.python)
        venv.add("late", "1.0")
        finished = watched(*command, options=["--lock", "../env.lock"], status=1)[1]
        assert finished.stdout == "" and "python_packages.late" in finished.stderr


def test_a_short_child_logs_little_however_large_its_environment(repo, tmp_path):
    python = Venv(tmp_path / "venv").python
    job = f"""
        for n in $(seq 300); do export SETTING_$n=$(printf %0100d $n); done
        for n in $(seq 30); do TASK=$n {python} -c pass; done
        cat ../run/.watch*/.git/*.log | wc -c
    """
    size = int(watched("bash", "-c", job)[1].stdout)
    assert 0 < size < 30 * 30_000 / 4


def test_srun_without_the_watchs_variables_is_named(repo, slurm):
    slurm.finish(slurm.submit(f"{BIN}/nshenv run -o ../run -- srun --export=NONE /bin/cat train.py"))
    assert nshenv.load("../run/environment.json").run.escaped == ["srun"]
