/* The library that LD_PRELOAD loads into each process of a watched command.
 *
 * It wraps the C library's file functions, and appends what they did to the watch's log (see log.py for the format).
 * Under `nshenv rerun` it also refuses changes to the original run's files. And it keeps itself in the environment
 * of each program that is started.
 *
 * It runs inside other people's jobs: in signal handlers, after fork and vfork, and beside other allocators. So it
 * never allocates, takes no lock, keeps no descriptor open, leaves errno as it was, and does its own work by raw
 * system calls. It uses only symbols that both glibc 2.17 and musl have.
 */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <utime.h>

/* glibc 2.34 gave these new versions, which the loader of an older node would refuse. */
#ifdef __x86_64__
__asm__(".symver dlsym, dlsym@GLIBC_2.2.5\n.symver dladdr, dladdr@GLIBC_2.2.5");
#else
__asm__(".symver dlsym, dlsym@GLIBC_2.17\n.symver dladdr, dladdr@GLIBC_2.17");
#endif

/* Older headers lack this number. */
#ifndef SYS_statx
#ifdef __x86_64__
#define SYS_statx 332
#else
#define SYS_statx 291
#endif
#endif

#define EXPORT __attribute__((visibility("default")))
/* A function with a path on its stack is not inlined, so that a small stack never holds two. */
#define NOINLINE __attribute__((noinline))
#define LOAD(place) __atomic_load_n(place, __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_RELAXED)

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

enum { READ = 'R', SOURCE = 'S', LIBRARY = 'L', LISTED = 'F', EXECUTED = 'X', PROCESS = 'P', MISSED = 'U' };
enum { WRITTEN = 'W', UPDATED = 'B', MADE = 'M', MOVED = 'V', REMOVED = 'D' };

#define MOST_WATCHES 4
#define SEEN_SLOTS 65536
#define ENOUGH_SLOTS 4096
#define LARGEST_LOCK 256
#define STATX_BIRTH 0x800
#define LARGEST_LOG (4LL << 30)
#define LONGEST_VARIABLE 131072
#define MOST_HIDDEN_AMONG 4096

static const char WATCH_VARIABLE[] = "NSHENV_WATCH=";
static const char GUARD_VARIABLE[] = "NSHENV_GUARD=";
static const char PRELOAD_VARIABLE[] = "LD_PRELOAD=";
/* The variables after this one were added by us, and the program is not to see them. */
static char HIDDEN_FROM_HERE[] = "NSHENV_HIDDEN=1";

struct watch {
    char log[PATH_MAX];
    char whole[PATH_MAX];  /* A file that is removed if an entry is lost. That works on a full disk too. */
    char enough[PATH_MAX]; /* A file that lists the folders of which the watch needs no more entries. */
    long enough_offset;
    uint64_t enough_keys[ENOUGH_SLOTS];
    unsigned entries;
};

/* These are set once, as the library is loaded. They are copies, as a program may overwrite its environment. */
static struct watch watches[MOST_WATCHES];
static int watch_count;
static char watch_variable[LONGEST_VARIABLE], guard_variable[LONGEST_VARIABLE], own_path[PATH_MAX];
static char python_path[LONGEST_VARIABLE + PATH_MAX];
static const char *given_python_path;
static long process_id; /* A forked child goes on under its parent's. */
static bool is_python, is_first_rank;

/* What has been logged, as hashes. A collision or a race only makes a path be logged again. */
static uint64_t seen[SEEN_SLOTS];

/* One of these exists if the program is a Python. */
extern void Py_Initialize(void) __attribute__((weak));
extern void pypy_main_startup(void) __attribute__((weak));

/* Text and paths */

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* Add text to a buffer, if it fits. */
static bool append(char *buffer, size_t size, const char *text) {
    if (strlen(buffer) + strlen(text) >= size) return false;
    strcat(buffer, text);
    return true;
}

/* Write a number, and return its end. */
static char *put_number(char *out, long long number) {
    char digits[20];
    int count = 0;
    if (number < 0) *out++ = '-';
    do {
        digits[count++] = (char)('0' + llabs(number % 10));
        number /= 10;
    } while (number);
    while (count) *out++ = digits[--count];
    *out = '\0';
    return out;
}

/* Return the last entry of an environment that starts with `NAME=`. That is the one which the loader obeys. */
static char *entry_in(char *const *variables, const char *start) {
    char *found = NULL;
    for (; variables && *variables; variables++)
        if (starts_with(*variables, start)) found = *variables;
    return found;
}

static long long nanoseconds(struct timespec time) {
    return (long long)((unsigned long long)time.tv_sec * 1000000000ULL + (unsigned long long)time.tv_nsec);
}

static int stat_at(int folder, const char *path, struct stat *info, int flags) {
    return (int)syscall(SYS_newfstatat, folder, path, info, flags);
}

static int open_own(int folder, const char *path, int flags) {
    return (int)syscall(SYS_openat, folder, path, flags | O_CLOEXEC, 0600);
}

static bool path_of_descriptor(int descriptor, char *path) {
    char link[40] = "/proc/self/fd/";
    put_number(link + strlen(link), descriptor);
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    return path[0] == '/';
}

/* Spell a path from the root, without `.` and `..`. Links stay, as a record names a file as the run did. */
static bool make_absolute(int folder, const char *given, char *path) {
    path[0] = '\0';
    if (given[0] != '/' && folder == AT_FDCWD && syscall(SYS_getcwd, path, PATH_MAX) < 0) return false;
    if (given[0] != '/' && folder != AT_FDCWD && !path_of_descriptor(folder, path)) return false;
    size_t length = path[0] && path[1] ? strlen(path) : 0;
    while (*given) {
        size_t step = strcspn(given, "/");
        if (step == 2 && given[0] == '.' && given[1] == '.') {
            while (length && path[--length] != '/') {}
        } else if (step > 1 || (step == 1 && given[0] != '.')) {
            if (length + step + 2 > PATH_MAX) return false;
            path[length++] = '/';
            memcpy(path + length, given, step);
            length += step;
        }
        given += step + (given[step] == '/');
    }
    strcpy(path + length, length ? "" : "/");
    return true;
}

/* FNV-1a, which can be continued from any prefix. */
#define EMPTY_HASH 0xcbf29ce484222325ULL
static uint64_t hashed(uint64_t hash, const char *text, size_t length) {
    while (length--) hash = (hash ^ (unsigned char)*text++) * 0x100000001b3ULL;
    return hash;
}

static uint64_t *slot_of(uint64_t *table, size_t size, uint64_t key) { return &table[(key ^ key >> 32) % size]; }

static bool holds(uint64_t *table, size_t size, uint64_t key) { return LOAD(slot_of(table, size, key)) == key; }

/* The log */

/* Append an entry in one write, so that those of several processes never mix. Return whether that was done. */
static bool append_to(const char *file, int flags, char kind, const long long numbers[4], const char *text) {
    char head[128] = {'\0', kind}; /* The first NUL ends what a failed write may have left. */
    char *end = put_number(head + 2, process_id);
    for (int index = 0; index < 4; index++) {
        *end++ = ' ';
        end = put_number(end, numbers[index]);
    }
    *end++ = ' ';
    struct iovec parts[] = {{head, (size_t)(end - head)}, {(char *)text, strlen(text) + 1}};

    int descriptor = open_own(AT_FDCWD, file, O_WRONLY | O_APPEND | flags);
    if (descriptor < 0) return false;
    /* A write past `ulimit -f` would kill the process. The margin is for others that append meanwhile. */
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    syscall(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    long long size = syscall(SYS_lseek, descriptor, 0L, SEEK_END);
    bool has_room = size < LARGEST_LOG && (rlim_t)size + 16 * PATH_MAX < limit.rlim_cur;
    long written = has_room ? syscall(SYS_writev, descriptor, parts, 2) : -1;
    bool is_closed = !syscall(SYS_close, descriptor); /* NFS tells of a full disk only here. */
    return is_closed && written == (long)(parts[0].iov_len + parts[1].iov_len);
}

/* Learn what the watch has added to its list. Each item is a kind, and `folder/` or `folder/` `*.suffix`. */
static void read_enough(struct watch *watch) {
    int descriptor = open_own(AT_FDCWD, watch->enough, O_RDONLY);
    if (descriptor < 0) return;
    char chunk[256];
    uint64_t key = EMPTY_HASH;
    long offset = LOAD(&watch->enough_offset), count;
    while ((count = syscall(SYS_pread64, descriptor, chunk, sizeof chunk, offset)) > 0) {
        for (long index = 0; index < count; index++) {
            offset++;
            if (chunk[index]) {
                key = hashed(key, &chunk[index], 1);
                continue;
            }
            STORE(slot_of(watch->enough_keys, ENOUGH_SLOTS, key), key);
            STORE(&watch->enough_offset, offset);
            key = EMPTY_HASH;
        }
    }
    syscall(SYS_close, descriptor);
}

static bool has_enough(struct watch *watch, char kind, const char *path) {
    if (!LOAD(&watch->enough_offset) || kind == SOURCE || kind == LIBRARY || kind == EXECUTED) return false;
    uint64_t key = hashed(EMPTY_HASH, kind == READ || kind == LISTED ? "R" : "W", 1);
    for (const char *slash; (slash = strchr(path, '/')); path = slash + 1) {
        key = hashed(key, path, (size_t)(slash + 1 - path));
        if (holds(watch->enough_keys, ENOUGH_SLOTS, key)) return true;
    }
    const char *suffix = strrchr(path, '.');
    if (!suffix || suffix[1] < 'A') suffix = "";
    return holds(watch->enough_keys, ENOUGH_SLOTS, hashed(hashed(key, "*", 1), suffix, strlen(suffix)));
}

static void tell(struct watch *watch, char kind, const long long numbers[4], const char *text) {
    /* Only a new process makes the log. Else `rm -r` of the run's folder would find it there again, and fail. */
    errno = 0;
    if (!append_to(watch->log, kind == PROCESS ? O_CREAT : 0, kind, numbers, text) && errno != ENOENT)
        syscall(SYS_unlinkat, AT_FDCWD, watch->whole, 0);
    if (__atomic_add_fetch(&watch->entries, 1, __ATOMIC_RELAXED) % 32 == 0) read_enough(watch);
}

static void tell_all(char kind, const long long numbers[4], const char *text) {
    for (int index = 0; index < watch_count; index++) tell(&watches[index], kind, numbers, text);
}

static void tell_missed(const char *reason) { tell_all(MISSED, (long long[4]){0}, reason); }

/* What nshenv's own threads do, as for a capture within the job, is not the run's. */
static bool is_own_thread(void) {
    char name[16] = "";
    syscall(SYS_prctl, PR_GET_NAME, name);
    return !strcmp(name, "nshenv");
}

/* Python opens the bytecode of a module that it imports. Change that path into the source's. */
static bool to_source(char *path) {
    char *name = strrchr(path, '/');
    char *tag = strchr(name, '.');
    if (!strcmp(tag, ".pyc")) return true; /* It was shipped without a source. */
    strcpy(tag, ".py");
    char *cache = strstr(path, "/__pycache__/");
    if (cache) {
        memmove(cache, name, strlen(name) + 1);
        return true;
    }
    /* Below PYTHONPYCACHEPREFIX, the path ends with the source's. */
    struct stat info;
    for (char *rest = path; rest; rest = strchr(rest + 1, '/')) {
        if (!stat_at(AT_FDCWD, rest, &info, 0)) {
            memmove(path, rest, strlen(rest) + 1);
            return true;
        }
    }
    return false;
}

static uint64_t key_of(char kind, const char *path) {
    size_t length = strlen(path);
    /* A thousand ranks need not each name the same thousands of modules. One file of each package will do. */
    const char *site = is_first_rank ? NULL : strstr(path, "-packages/");
    if (site) length = (size_t)(site - path) + 10 + strcspn(site + 10, "/");
    return hashed(hashed(EMPTY_HASH, path, length), &kind, 1);
}

static bool is_never_logged(const char *path) {
    bool is_standard_library = strstr(path, "/lib/python3.") && !strstr(path, "-packages/");
    return is_standard_library || strstr(path, "/nshenv/_observer/") || starts_with(path, "/proc/") || starts_with(path, "/sys/");
}

/* Log an absolute path, with the state of its file, unless it is known. `descriptor` is -1 if it is not open. */
static void log_path(char kind, char *path, int descriptor) {
    if (is_python && kind == READ && (ends_with(path, ".py") || ends_with(path, ".pyc"))) {
        if (ends_with(path, ".pyc") && !to_source(path)) return;
        kind = SOURCE;
        descriptor = -1;
    }
    bool is_wanted[MOST_WATCHES], is_wanted_at_all = false;
    for (int index = 0; index < watch_count; index++) {
        is_wanted[index] = !has_enough(&watches[index], kind, path);
        is_wanted_at_all |= is_wanted[index];
    }
    if (!is_wanted_at_all) return;
    uint64_t key = key_of(kind, path);
    if (holds(seen, SEEN_SLOTS, key) || is_never_logged(path) || strstr(path, "/__pycache__") || is_own_thread()) return;

    struct stat info = {0};
    long failed = descriptor < 0 ? stat_at(AT_FDCWD, path, &info, kind == REMOVED ? AT_SYMLINK_NOFOLLOW : 0)
                                 : syscall(SYS_fstat, descriptor, &info);
    if (failed && kind != LIBRARY) return; /* A library that is gone was still loaded. */
    STORE(slot_of(seen, SEEN_SLOTS, key), key);
    const char of_folders[] = {LISTED, MADE, MOVED, '\0'};
    if (S_ISDIR(info.st_mode) ? !strchr(of_folders, kind) : !failed && !S_ISREG(info.st_mode)) return;
    long long state[] = {S_ISDIR(info.st_mode) ? -1 : info.st_size, nanoseconds(info.st_mtim), nanoseconds(info.st_ctim),
                         (long long)info.st_ino};
    for (int index = 0; index < watch_count; index++)
        if (is_wanted[index]) tell(&watches[index], kind, state, path);
}

/* Log a path as the program gave it. */
static NOINLINE void log_given(char kind, int folder, const char *given, int descriptor) {
    if (!watch_count || !given) return;
    int error = errno;
    char path[PATH_MAX];
    struct stat named, opened;
    if (!make_absolute(folder, given, path)) {
        tell_missed("a path was too long, or began in a folder that is gone");
    } else {
        /* `link/..` is not the folder that holds the link. */
        if (descriptor >= 0 && strstr(given, "/..") && !syscall(SYS_fstat, descriptor, &opened) &&
            (stat_at(AT_FDCWD, path, &named, 0) || named.st_ino != opened.st_ino))
            path_of_descriptor(descriptor, path);
        log_path(kind, path, descriptor);
    }
    errno = error;
}

/* Log the libraries that are loaded. The loader opens them without calling any function that we could wrap. */
static NOINLINE void log_libraries(void) {
    int error = errno;
    int descriptor = watch_count ? open_own(AT_FDCWD, "/proc/self/maps", O_RDONLY) : -1;
    char chunk[1024], line[PATH_MAX];
    size_t length = 0;
    for (long count; descriptor >= 0 && (count = syscall(SYS_read, descriptor, chunk, sizeof chunk)) > 0;) {
        for (long index = 0; index < count; index++) {
            if (chunk[index] != '\n') {
                if (length < sizeof line - 1) line[length++] = chunk[index];
                continue;
            }
            line[length] = '\0';
            length = 0;
            char *path = strchr(line, '/');
            if (!path || !strstr(line, " r-xp ") || !strstr(path, ".so")) continue;
            /* The system's are of no interest for each `cat` and subshell. */
            if (is_python || !(starts_with(path, "/usr/lib") || starts_with(path, "/lib"))) log_path(LIBRARY, path, -1);
        }
    }
    if (descriptor >= 0) syscall(SYS_close, descriptor);
    errno = error;
}

/* The guard of a rerun. Its variable has a rule on each line, which originals.py describes. */

/* Return the text of the next rule of a sort, and its length, or NULL. `after` is the last one found. */
static const char *next_rule(const char *after, char sort, size_t *length) {
    const char start[] = {'\n', sort, '\0'};
    const char *rule = strstr(after ? after : guard_variable, start);
    if (rule) *length = strcspn(rule + 2, "\n");
    return rule ? rule + 2 : NULL;
}

static bool is_within_rule(char sort, const char *path) {
    size_t length;
    for (const char *rule = NULL; (rule = next_rule(rule, sort, &length));)
        if (!strncmp(path, rule, length) && (path[length] == '/' || !path[length])) return true;
    return false;
}

static bool is_housekeeping(const char *path) {
    if (starts_with(path, "/proc/") || starts_with(path, "/sys/")) return true;
    size_t length;
    for (const char *rule = NULL; (rule = next_rule(rule, 'A', &length));) {
        bool is_prefix = strchr("/_", rule[length - 1]);
        for (const char *at = path; (at = memmem(at, strlen(at), rule, length)); at++)
            if (is_prefix || at[length] == '/' || !at[length]) return true;
    }
    return false;
}

static long long start_of_rerun(void) {
    size_t length = 0;
    long long time = 0;
    for (const char *digit = next_rule(NULL, 'U', &length); length--; digit++) time = 10 * time + (*digit - '0');
    return time;
}

/* Find where a path really leads. If nothing is there yet, that is a name in the real place of its folder. */
static bool make_real(int folder, const char *given, bool follows_link, char *path) {
    const char *name = "";
    int descriptor = open_own(folder, given, O_PATH | (follows_link ? 0 : O_NOFOLLOW));
    if (descriptor < 0 && strlen(given) < PATH_MAX - 1) {
        const char *slash = strrchr(given, '/');
        name = slash && slash[1] ? slash + 1 : slash ? "" : given;
        memcpy(path, given, (size_t)(*name ? name - given : 0));
        strcpy(path + (*name ? name - given : 0), ".");
        descriptor = *name ? open_own(folder, path, O_PATH) : -1;
    }
    bool is_found = descriptor >= 0 && path_of_descriptor(descriptor, path);
    if (descriptor >= 0) syscall(SYS_close, descriptor);
    if (!is_found) return make_absolute(folder, given, path);
    return !*name || (append(path, PATH_MAX, "/") && append(path, PATH_MAX, name));
}

/* Return when a file was made, which `chown` and the like do not change. Not every system knows. */
static long long birth_of(const char *path) {
    struct { uint32_t known, other[19]; int64_t seconds; uint32_t nanoseconds, rest[41]; } info = {0};
    syscall(SYS_statx, AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BIRTH, &info);
    return info.known & STATX_BIRTH && info.seconds ? info.seconds * 1000000000LL + info.nanoseconds : LLONG_MAX;
}

static bool is_of_original(char kind, const char *path) {
    if (is_within_rule('O', path)) return false;
    struct stat info;
    bool exists = !stat_at(AT_FDCWD, path, &info, AT_SYMLINK_NOFOLLOW);
    if (exists && kind == MADE) return false; /* The call fails by itself, in the way that the program expects. */
    /* A reader of an sqlite database makes or opens these beside it, and may remove an empty log. */
    bool is_of_sqlite = ends_with(path, "-wal") || ends_with(path, "-shm");
    if (is_of_sqlite && (!exists || kind == UPDATED || !info.st_size)) return false;
    /* A reader may open a lock for update, also within a protected folder. */
    if (!(exists && kind == UPDATED) && is_within_rule('P', path)) return true;
    /* A program's lock holds at most its id. A longer one is such as uv.lock. */
    bool is_document = exists && ends_with(path, ".lock") && info.st_size > LARGEST_LOCK;
    if (!exists || (is_housekeeping(path) && !is_document)) return false;
    if (S_ISDIR(info.st_mode) ? kind != MOVED : !S_ISREG(info.st_mode) && !S_ISLNK(info.st_mode)) return false;
    /* The time of modification says nothing, since tar and `cp -p` give an old one to new files. */
    long long began = start_of_rerun();
    if (nanoseconds(info.st_ctim) < began) return true;
    /* An old file with several links may have got one from the rerun, as uv links files out of its cache. */
    return (S_ISDIR(info.st_mode) || info.st_nlink == 1) && birth_of(path) < began;
}

static bool is_sqlite(const char *path) {
    char head[16] = "";
    int descriptor = open_own(AT_FDCWD, path, O_RDONLY);
    syscall(SYS_read, descriptor, head, sizeof head);
    syscall(SYS_close, descriptor);
    return !memcmp(head, "SQLite format 3", sizeof head);
}

static void tell_guard(char kind, const char *refused) {
    char file[1024] = "";
    size_t length;
    const char *rule = next_rule(NULL, 'L', &length);
    if (rule && length < sizeof file) append_to(memcpy(file, rule, length), O_CREAT, kind, (long long[4]){0}, refused);
}

enum answer { ALLOWED, READ_ONLY, REFUSED };

/* Return what becomes of a call that could change a file. If it is not allowed, errno is set. */
static NOINLINE enum answer ask_guard(char kind, int folder, const char *given) {
    if (!guard_variable[0] || !given || kind == READ) return ALLOWED;
    int error = errno;
    char path[PATH_MAX];
    enum answer answer = ALLOWED;
    if (make_real(folder, given, kind == WRITTEN || kind == UPDATED, path) && is_of_original(kind, path)) {
        /* sqlite, LMDB and numpy's memmap open for update even to read. They get a descriptor that cannot write.
         * sqlite would then write to its log instead, but if it is refused it goes on as a reader. */
        bool may_be_reader = kind == UPDATED && is_within_rule('I', path);
        answer = may_be_reader && !is_sqlite(path) ? READ_ONLY : REFUSED;
        tell_guard(may_be_reader ? READ : WRITTEN, path);
    }
    errno = answer == ALLOWED ? error : EACCES;
    return answer;
}

static bool is_refused(char kind, int folder, const char *given) { return ask_guard(kind, folder, given) != ALLOWED; }

/* Return whether a program would run without us, as a static or a Go one does. preload.py asks the same. */
static bool would_escape(const char *program) {
    int descriptor = open_own(AT_FDCWD, program, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) return false;
    Elf64_Ehdr head = {0};
    syscall(SYS_pread64, descriptor, &head, sizeof head, 0L);
    bool is_binary = !memcmp(head.e_ident, ELFMAG, SELFMAG), has_loader = false, is_go = false;
    for (size_t index = 0; is_binary && head.e_ident[EI_CLASS] == ELFCLASS64 && index < head.e_phnum; index++) {
        Elf64_Phdr part = {0};
        char owner[4] = "";
        syscall(SYS_pread64, descriptor, &part, sizeof part, head.e_phoff + index * sizeof part);
        if (part.p_type == PT_NOTE) syscall(SYS_pread64, descriptor, owner, sizeof owner, part.p_offset + sizeof(Elf64_Nhdr));
        has_loader |= part.p_type == PT_INTERP;
        is_go |= !memcmp(owner, "Go\0", sizeof owner);
    }
    syscall(SYS_close, descriptor);
    return is_binary && (!has_loader || is_go);
}

/* Return whether a program must not start, since nothing would keep it from the original's files. */
static bool is_start_refused(const char *program) {
    size_t length;
    const char *name = strrchr(program, '/') ? strrchr(program, '/') + 1 : program;
    if (!next_rule(NULL, 'T', &length) || is_within_rule('T', name) || is_own_thread() || !would_escape(program)) return false;
    tell_guard(EXECUTED, program);
    return true;
}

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

/* Return whether a file is to keep its mode and times. With no path, the descriptor is the file's own.
 * The call then seems to succeed, since scripts use `chmod +x` and `touch` on what is already as they want it. */
static NOINLINE bool stays_as_it_is(int folder, const char *given, int flags) {
    if (!guard_variable[0]) return false;
    int error = errno;
    char path[PATH_MAX];
    struct stat info;
    bool is_found = given && *given ? make_real(folder, given, !(flags & AT_SYMLINK_NOFOLLOW), path)
                                    : path_of_descriptor(folder, path);
    bool stays = is_found && !stat_at(AT_FDCWD, path, &info, AT_SYMLINK_NOFOLLOW) && is_of_original(MOVED, path);
    errno = error;
    return stays;
}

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
