/* The library that LD_PRELOAD loads into each process of a watched command.
 *
 * It wraps the C library's file functions, and appends what they did to the watch's log (log.h).
 * Under `nshenv rerun` it also refuses changes to the original run's files (guard.h). And it keeps itself in the
 * environment of each program that is started.
 *
 * It runs inside other people's jobs: in signal handlers, after fork and vfork, and beside other allocators. So it
 * never allocates, takes no lock, keeps no descriptor open, leaves errno as it was, and does its own work by raw
 * system calls. It uses only symbols that both glibc 2.17 and musl have.
 */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <utime.h>

#include "guard.h"
#include "log.h"
#include "paths.h"

/* glibc 2.34 gave these new versions, which the loader of an older node would refuse. */
#ifdef __x86_64__
__asm__(".symver dlsym, dlsym@GLIBC_2.2.5\n.symver dladdr, dladdr@GLIBC_2.2.5");
#else
__asm__(".symver dlsym, dlsym@GLIBC_2.17\n.symver dladdr, dladdr@GLIBC_2.17");
#endif

#define EXPORT __attribute__((visibility("default")))

/* The functions that we wrap are looked up as we are loaded, since that is not safe in a signal handler. */
#define WRAPPED(each) \
    each(open) each(open64) each(openat) each(openat64) each(creat) each(creat64) each(mkstemp) each(mkstemp64) \
    each(mkostemp) each(mkostemp64) each(fopen) each(fopen64) each(freopen) each(freopen64) each(truncate) \
    each(truncate64) each(opendir) each(dlopen) each(mkdir) each(mkdirat) each(symlink) each(symlinkat) each(unlink) \
    each(unlinkat) each(remove) each(rmdir) each(rename) each(renameat) each(link) each(linkat) each(execve) \
    each(execvpe) each(fexecve) each(posix_spawn) each(posix_spawnp) each(system) each(popen) each(getenv) \
    each(chmod) each(fchmod) each(fchmodat) each(utime) each(utimes) each(utimensat) each(futimens) each(fcntl)
#define DECLARE(name) static __typeof__(&name) next_##name;
#define LOOK_UP(name) next_##name = dlsym(RTLD_NEXT, #name);
WRAPPED(DECLARE)
/* The function that the program would have called without us. Other libraries may start before this one. */
#define NEXT(name) (next_##name ? next_##name : (__typeof__(&name))dlsym(RTLD_NEXT, #name))

#define MOST_HIDDEN_AMONG 4096

static const char WATCH_VARIABLE[] = "NSHENV_WATCH=";
static const char GUARD_VARIABLE[] = "NSHENV_GUARD=";
static const char PRELOAD_VARIABLE[] = "LD_PRELOAD=";
/* The variables after this one were added by us, and the program is not to see them. */
static char HIDDEN_FROM_HERE[] = "NSHENV_HIDDEN=1";

/* These are set once, as the library is loaded. They are copies, as a program may overwrite its environment. */
static char watch_variable[LONGEST_VARIABLE], own_path[PATH_MAX];
static char python_path[LONGEST_VARIABLE + PATH_MAX];
static const char *given_python_path;

/* One of these exists if the program is a Python. */
extern void Py_Initialize(void) __attribute__((weak));
extern void pypy_main_startup(void) __attribute__((weak));

/* Opening files */

static char kind_of_flags(int flags) {
    if ((flags & O_ACCMODE) == O_RDONLY && !(flags & O_TRUNC)) return READ;
    return (flags & O_ACCMODE) == O_RDWR && !(flags & (O_TRUNC | O_APPEND | O_EXCL)) ? UPDATED : WRITTEN;
}

/* LMDB opens a file write-only even to read. So to the guard that too is an update, unless it cuts or appends. */
static char guarded_kind_of_flags(int flags) {
    return kind_of_flags((flags & O_ACCMODE) == O_WRONLY ? (flags & ~O_ACCMODE) | O_RDWR : flags);
}

static char kind_of_mode(const char *mode) { return mode[0] != 'r' ? WRITTEN : strchr(mode, '+') ? UPDATED : READ; }

/* The body of a wrapper that returns a descriptor. The call is to use the flags that are `allowed`. */
#define OPENING(folder, flags, call) \
    enum answer answer = ask_guard(guarded_kind_of_flags(flags), folder, path); \
    if (answer == REFUSED) return -1; \
    __attribute__((unused)) int allowed = answer == READ_ONLY ? (flags) & ~O_ACCMODE : (flags); \
    int descriptor = call; \
    if (descriptor >= 0 && !((flags) & O_PATH)) log_given(kind_of_flags(flags), folder, path, descriptor); \
    return descriptor;

#define TAKE_MODE \
    va_list rest; \
    va_start(rest, flags); \
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
    va_end(rest);

/* The body of a wrapper that returns a stream. The call is to use the mode that is `allowed`. */
#define OPENING_STREAM(call) \
    enum answer answer = ask_guard(kind_of_mode(mode), AT_FDCWD, path); \
    if (answer == REFUSED) return NULL; \
    const char *allowed = answer == READ_ONLY ? "r" : mode; \
    FILE *opened = call; \
    if (opened) log_given(kind_of_mode(mode), AT_FDCWD, path, fileno_unlocked(opened)); \
    return opened;

#define WRAP_OPENERS(bits, offset_type) \
    EXPORT int open##bits(const char *path, int flags, ...) { \
        TAKE_MODE OPENING(AT_FDCWD, flags, NEXT(open##bits)(path, allowed, mode)) \
    } \
    EXPORT int openat##bits(int folder, const char *path, int flags, ...) { \
        TAKE_MODE OPENING(folder, flags, NEXT(openat##bits)(folder, path, allowed, mode)) \
    } \
    /* A program that was built with _FORTIFY_SOURCE calls these two. */ \
    EXPORT int __open##bits##_2(const char *path, int flags) { return open##bits(path, flags, 0); } \
    EXPORT int __openat##bits##_2(int folder, const char *path, int flags) { \
        return openat##bits(folder, path, flags, 0); \
    } \
    EXPORT int creat##bits(const char *path, mode_t mode) { \
        OPENING(AT_FDCWD, O_WRONLY | O_TRUNC, NEXT(creat##bits)(path, mode)) \
    } \
    EXPORT int mkstemp##bits(char *path) { OPENING(AT_FDCWD, O_RDWR | O_EXCL, NEXT(mkstemp##bits)(path)) } \
    EXPORT int mkostemp##bits(char *path, int flags) { \
        OPENING(AT_FDCWD, O_RDWR | O_EXCL, NEXT(mkostemp##bits)(path, flags)) \
    } \
    EXPORT FILE *fopen##bits(const char *path, const char *mode) { OPENING_STREAM(NEXT(fopen##bits)(path, allowed)) } \
    EXPORT FILE *freopen##bits(const char *path, const char *mode, FILE *stream) { \
        OPENING_STREAM(NEXT(freopen##bits)(path, allowed, stream)) \
    } \
    EXPORT int truncate##bits(const char *path, offset_type size) { \
        if (is_refused(WRITTEN, AT_FDCWD, path)) return -1; \
        return logged(NEXT(truncate##bits)(path, size), WRITTEN, AT_FDCWD, path); \
    }

/* Log a path if a call has succeeded, and return its result. */
static int logged(int result, char kind, int folder, const char *path) {
    if (!result) log_given(kind, folder, path, -1);
    return result;
}

WRAP_OPENERS(, off_t)
WRAP_OPENERS(64, off64_t)

EXPORT DIR *opendir(const char *path) {
    DIR *folder = NEXT(opendir)(path);
    if (folder) log_given(LISTED, AT_FDCWD, path, dirfd(folder));
    return folder;
}

/* The loader searches the paths of the library that calls it. So this must end in a jump, and not in a call. */
EXPORT void *dlopen(const char *path, int flags) {
    if (path && strchr(path, '/') && !strchr(path, '$')) {
        int error = errno;
        logged((int)syscall(SYS_faccessat, AT_FDCWD, path, R_OK), LIBRARY, AT_FDCWD, path);
        errno = error;
    }
    void *(*next)(const char *, int) = NEXT(dlopen);
#if __has_attribute(musttail)
    __attribute__((musttail))
#endif
    return next(path, flags);
}

/* Changing folders */

#define MAKING(folder, call) return is_refused(MADE, folder, path) ? -1 : logged(call, MADE, folder, path);
EXPORT int mkdir(const char *path, mode_t mode) { MAKING(AT_FDCWD, NEXT(mkdir)(path, mode)) }
EXPORT int mkdirat(int folder, const char *path, mode_t mode) { MAKING(folder, NEXT(mkdirat)(folder, path, mode)) }
EXPORT int symlink(const char *target, const char *path) {
    return is_refused(MADE, AT_FDCWD, path) ? -1 : NEXT(symlink)(target, path);
}
EXPORT int symlinkat(const char *target, int folder, const char *path) {
    return is_refused(MADE, folder, path) ? -1 : NEXT(symlinkat)(target, folder, path);
}

/* The file is logged first, while it still has an inode. */
#define REMOVING(folder, call) \
    if (is_refused(REMOVED, folder, path)) return -1; \
    log_given(REMOVED, folder, path, -1); \
    return call;
EXPORT int unlink(const char *path) { REMOVING(AT_FDCWD, NEXT(unlink)(path)) }
EXPORT int unlinkat(int folder, const char *path, int flags) { REMOVING(folder, NEXT(unlinkat)(folder, path, flags)) }
EXPORT int remove(const char *path) { REMOVING(AT_FDCWD, NEXT(remove)(path)) }
EXPORT int rmdir(const char *path) { REMOVING(AT_FDCWD, NEXT(rmdir)(path)) }

/* A file can be changed through a new link to it, so the guard takes a link for an update. */
#define MOVING(kind, from_folder, to_folder, call) \
    if (is_refused(kind, from_folder, from) || is_refused(MOVED, to_folder, to)) return -1; \
    return logged(call, MOVED, to_folder, to);
EXPORT int rename(const char *from, const char *to) { MOVING(MOVED, AT_FDCWD, AT_FDCWD, NEXT(rename)(from, to)) }
EXPORT int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    MOVING(MOVED, from_folder, to_folder, NEXT(renameat)(from_folder, from, to_folder, to))
}
/* glibc has this one since 2.28 only. A program that finds ours would take it for granted. */
EXPORT int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    MOVING(MOVED, from_folder, to_folder, (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, flags))
}
EXPORT int link(const char *from, const char *to) { MOVING(UPDATED, AT_FDCWD, AT_FDCWD, NEXT(link)(from, to)) }
EXPORT int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    MOVING(UPDATED, from_folder, to_folder, NEXT(linkat)(from_folder, from, to_folder, to, flags))
}

/* Changing modes, times and locks */

#define ADJUSTING(folder, path, flags, call) return stays_as_it_is(folder, path, flags) ? 0 : call;
EXPORT int chmod(const char *path, mode_t mode) { ADJUSTING(AT_FDCWD, path, 0, NEXT(chmod)(path, mode)) }
EXPORT int fchmod(int descriptor, mode_t mode) { ADJUSTING(descriptor, NULL, 0, NEXT(fchmod)(descriptor, mode)) }
EXPORT int fchmodat(int folder, const char *path, mode_t mode, int flags) {
    ADJUSTING(folder, path, flags, NEXT(fchmodat)(folder, path, mode, flags))
}
EXPORT int utime(const char *path, const struct utimbuf *times) { ADJUSTING(AT_FDCWD, path, 0, NEXT(utime)(path, times)) }
EXPORT int utimes(const char *path, const struct timeval times[2]) {
    ADJUSTING(AT_FDCWD, path, 0, NEXT(utimes)(path, times))
}
EXPORT int utimensat(int folder, const char *path, const struct timespec times[2], int flags) {
    ADJUSTING(folder, path, flags, NEXT(utimensat)(folder, path, times, flags))
}
EXPORT int futimens(int descriptor, const struct timespec times[2]) {
    ADJUSTING(descriptor, NULL, 0, NEXT(futimens)(descriptor, times))
}

/* A descriptor that the guard has opened read-only cannot take a writer's lock, as duckdb asks. It takes a reader's. */
EXPORT int fcntl(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int result = NEXT(fcntl)(descriptor, command, argument);
    bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    if (result >= 0 || !locks || errno != EBADF || !guard_variable[0] || !argument) return result;
    /* sqlite knows that it only reads. With that lock it would take itself for the last user, and remove `-shm`. */
    if (holds_sqlite(descriptor)) return result;
    struct flock shared = *(struct flock *)argument;
    shared.l_type = F_RDLCK;
    return NEXT(fcntl)(descriptor, command, &shared);
}
/* On 64-bit machines this is the same function, under the name that glibc has since 2.28. */
EXPORT int fcntl64(int descriptor, int command, ...) __attribute__((alias("fcntl")));

/* Starting programs */

/* Log a program before it starts. If it turns out to be static, this is all that the watch hears of it.
 * Return whether it may start. */
static NOINLINE bool admit_program(const char *name, bool searches) {
    if ((!watch_count && !guard_variable[0]) || !name) return true;
    int error = errno;
    char given[PATH_MAX / 4] = "";
    const char *folders = searches && !strchr(name, '/') ? getenv("PATH") : NULL;
    for (size_t length; folders; folders = folders[length] ? folders + length + 1 : NULL) {
        length = strcspn(folders, ":");
        if (length + strlen(name) + 2 > sizeof given) continue;
        memcpy(given, folders, length);
        strcpy(given + length, length ? "/" : "");
        if (!syscall(SYS_faccessat, AT_FDCWD, strcat(given, name), X_OK)) break;
    }
    const char *program = given[0] ? given : name;
    bool refuses = is_start_refused(program);
    if (!refuses) log_given(EXECUTED, AT_FDCWD, program, -1);
    errno = refuses ? EACCES : error;
    return !refuses;
}

/* Return whether a program that is started with these variables is watched and guarded as this one is. */
static bool passes_us_on(char *const *variables) {
    const char *preload = entry_in(variables, PRELOAD_VARIABLE);
    if (!watch_variable[0] && !guard_variable[0]) return true;
    if (watch_variable[0] && !entry_in(variables, WATCH_VARIABLE)) return false;
    if (guard_variable[0] && !entry_in(variables, GUARD_VARIABLE)) return false;
    return preload && strstr(preload, strrchr(own_path, '/'));
}

struct start {
    enum { EXECVE, EXECVPE, FEXECVE, SPAWN, SPAWNP } call;
    const char *program;
    char *const *arguments;
    int descriptor;
    pid_t *child;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
};

static int start_with(const struct start *how, char *const *variables) {
    switch (how->call) {
    case EXECVE: return NEXT(execve)(how->program, how->arguments, variables);
    case EXECVPE: return NEXT(execvpe)(how->program, how->arguments, variables);
    case FEXECVE: return NEXT(fexecve)(how->descriptor, how->arguments, variables);
    case SPAWN: return NEXT(posix_spawn)(how->child, how->program, how->actions, how->attributes, how->arguments, variables);
    default: return NEXT(posix_spawnp)(how->child, how->program, how->actions, how->attributes, how->arguments, variables);
    }
}

/* Start a program, with our variables put back if `env -i` or a new LD_PRELOAD has dropped them. */
static int start(const struct start *how, char *const *variables) {
    if (!admit_program(how->program, how->call == EXECVPE || how->call == SPAWNP))
        return how->call == SPAWN || how->call == SPAWNP ? EACCES : -1;
    if (passes_us_on(variables) || is_own_thread()) return start_with(how, variables);

    size_t count = 0;
    while (variables && variables[count]) count++;
    const char *theirs = entry_in(variables, PRELOAD_VARIABLE);
    char preload[(theirs ? strlen(theirs) : sizeof PRELOAD_VARIABLE) + strlen(own_path) + 2];
    strcpy(preload, theirs ? theirs : PRELOAD_VARIABLE);
    strcat(strcat(preload, ends_with(preload, "=") ? "" : ":"), own_path);

    /* Whoever has chosen a program's variables gets just those. Otherwise they stay in view, so that srun sends them. */
    bool hides = !entry_in(variables, WATCH_VARIABLE) && !entry_in(variables, GUARD_VARIABLE);
    char *all[count + 5], **end = all;
    for (size_t index = 0; index < count; index++)
        if (hides || !starts_with(variables[index], PRELOAD_VARIABLE)) *end++ = variables[index];
    if (hides) *end++ = HIDDEN_FROM_HERE;
    if (watch_variable[0] && !entry_in(variables, WATCH_VARIABLE)) *end++ = watch_variable;
    if (guard_variable[0] && !entry_in(variables, GUARD_VARIABLE)) *end++ = guard_variable;
    *end++ = preload;
    *end = NULL;
    return start_with(how, all);
}

EXPORT int execve(const char *path, char *const arguments[], char *const variables[]) {
    return start(&(struct start){.call = EXECVE, .program = path, .arguments = arguments}, variables);
}
EXPORT int execvpe(const char *name, char *const arguments[], char *const variables[]) {
    return start(&(struct start){.call = EXECVPE, .program = name, .arguments = arguments}, variables);
}
EXPORT int fexecve(int descriptor, char *const arguments[], char *const variables[]) {
    return start(&(struct start){.call = FEXECVE, .descriptor = descriptor, .arguments = arguments}, variables);
}
EXPORT int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }
EXPORT int execvp(const char *name, char *const arguments[]) { return execvpe(name, arguments, environ); }

#define WRAP_EXECL(name, with_array, takes_variables) \
    EXPORT int name(const char *program, const char *first, ...) { \
        va_list rest; \
        size_t count = 1; \
        va_start(rest, first); \
        while (va_arg(rest, char *)) count++; \
        va_end(rest); \
        char *arguments[count + 1]; \
        arguments[0] = (char *)first; \
        va_start(rest, first); \
        for (size_t index = 1; index <= count; index++) arguments[index] = va_arg(rest, char *); \
        char **variables = takes_variables ? va_arg(rest, char **) : environ; \
        va_end(rest); \
        return with_array(program, arguments, variables); \
    }
WRAP_EXECL(execl, execve, false)
WRAP_EXECL(execlp, execvpe, false)
WRAP_EXECL(execle, execve, true)

#define WRAP_SPAWN(name, call) \
    EXPORT int name(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions, \
                    const posix_spawnattr_t *attributes, char *const arguments[], char *const variables[]) { \
        return start(&(struct start){call, program, arguments, -1, child, actions, attributes}, variables); \
    }
WRAP_SPAWN(posix_spawn, SPAWN)
WRAP_SPAWN(posix_spawnp, SPAWNP)

/* The C library starts the shell of `system` and `popen` by itself, with the variables as they are. */
static bool may_start_shell(void) {
    if (passes_us_on(environ) || is_own_thread()) return true;
    int error = errno;
    tell_missed("a shell was started by system() or popen() without the watch's variables");
    if (guard_variable[0]) tell_guard(EXECUTED, "a shell without the guard's variables");
    errno = guard_variable[0] ? EACCES : error;
    return !guard_variable[0];
}
EXPORT int system(const char *command) { return may_start_shell() ? NEXT(system)(command) : -1; }
EXPORT FILE *popen(const char *command, const char *mode) { return may_start_shell() ? NEXT(popen)(command, mode) : NULL; }

/* Python's observer is put on the path that the interpreter asks for. The variable itself stays as it is. */
EXPORT char *getenv(const char *name) {
    if (!next_getenv) {
        /* An allocator may ask as it starts, and `dlsym` may allocate. */
        for (char **entry = environ; entry && *entry; entry++)
            if (starts_with(*entry, name) && (*entry)[strlen(name)] == '=') return *entry + strlen(name) + 1;
        return NULL;
    }
    char *value = next_getenv(name);
    return python_path[0] && value == given_python_path && !strcmp(name, "PYTHONPATH") ? python_path : value;
}

/* A program that was built with AddressSanitizer would otherwise refuse to start beside a preloaded library. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* The start and the end of a process */

/* Decode one field of a watch's setting, which is in hexadecimal, and add it to a path. Return the next field. */
static const char *append_field(char *path, const char *field) {
    for (; field[0] >= '0' && field[1] >= '0'; field += 2) {
        int high = field[0] % 16 + 9 * (field[0] > '9'), low = field[1] % 16 + 9 * (field[1] > '9');
        append(path, PATH_MAX, (char[]){(char)(16 * high + low), '\0'});
    }
    return field + (*field == ',');
}

/* The variable holds a setting for each watch, separated by spaces. Each begins with its folder and its tag. */
static void find_watches(void) {
    struct utsname machine;
    syscall(SYS_uname, &machine);
    for (const char *setting = strchr(watch_variable, '='); setting && watch_count < MOST_WATCHES;
         setting = strchr(setting + 1, ' ')) {
        struct watch *watch = &watches[watch_count];
        const char *tag = append_field(watch->log, setting + 1);
        if (watch->log[0] != '/') return;
        append(strcpy(watch->whole, watch->log), PATH_MAX, "/whole");
        append(strcpy(watch->enough, watch->log), PATH_MAX, "/enough");
        append(watch->log, PATH_MAX, "/");
        append_field(watch->log, tag);
        append(watch->log, PATH_MAX, "-");
        append(watch->log, PATH_MAX, machine.nodename);
        append(watch->log, PATH_MAX, ".log");
        watch_count++;
    }
}

/* The first array stays as it is, since Go's runtime finds the kernel's auxiliary vector at its end. */
static void hide_added_variables(void) {
    static char *visible[MOST_HIDDEN_AMONG];
    for (size_t index = 0; environ && environ[index] && index < MOST_HIDDEN_AMONG; index++) {
        if (!strcmp(environ[index], HIDDEN_FROM_HERE)) {
            environ = memcpy(visible, environ, index * sizeof *environ);
            return;
        }
    }
}

static bool has_first_rank(void) {
    static const char *const names[] = {
        "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK"};
    for (size_t index = 0; index < sizeof names / sizeof *names; index++) {
        const char *rank = getenv(names[index]);
        if (rank && strcmp(rank, "0") && strcmp(rank, "-1")) return false;
    }
    return true;
}

static void prepare_python_path(void) {
    given_python_path = getenv("PYTHONPATH");
    strcpy(python_path, own_path);
    strcpy(strrchr(python_path, '/'), "/startup");
    if (given_python_path && *given_python_path) {
        append(python_path, sizeof python_path, ":");
        append(python_path, sizeof python_path, given_python_path);
    }
}

static NOINLINE void log_process(void) {
    /* For a script, the kernel has the script's name and puts the interpreter's first among the arguments. */
    const char *given = program_invocation_name;
    if (!given || !strchr(given, '/')) given = (const char *)getauxval(AT_EXECFN);
    char path[PATH_MAX];
    long long facts[] = {syscall(SYS_getppid), syscall(SYS_getsid, 0), is_python, 0};
    tell_all(PROCESS, facts, given && make_absolute(AT_FDCWD, given, path) ? path : "/");
}

__attribute__((constructor)) static void begin(void) {
    int error = errno;
    Dl_info library;
    WRAPPED(LOOK_UP)
    if (dladdr(seen, &library) && library.dli_fname[0] == '/' && append(own_path, sizeof own_path, library.dli_fname)) {
        const char *watch = entry_in(environ, WATCH_VARIABLE), *guard = entry_in(environ, GUARD_VARIABLE);
        append(watch_variable, sizeof watch_variable, watch ? watch : "");
        append(guard_variable, sizeof guard_variable, guard ? guard : "");
        hide_added_variables();
        process_id = syscall(SYS_getpid);
        is_python = Py_Initialize || pypy_main_startup;
        is_first_rank = has_first_rank();
        find_watches();
        if (is_python && watch_count) prepare_python_path();
        log_process();
    }
    errno = error;
}

__attribute__((destructor)) static void end(void) { log_libraries(); }

/* Forked workers end by this, which runs no destructor. */
EXPORT void _exit(int status) {
    log_libraries();
    for (;;) syscall(SYS_exit_group, status);
}
