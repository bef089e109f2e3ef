/* How the native library appends to the logs of the watches. log.py has the format. */
#pragma once
#include <errno.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include "paths.h"

enum { READ = 'R', SOURCE = 'S', LIBRARY = 'L', LISTED = 'F', EXECUTED = 'X', PROCESS = 'P', MISSED = 'U' };
enum { WRITTEN = 'W', UPDATED = 'B', MADE = 'M', MOVED = 'V', REMOVED = 'D' };

#define MOST_WATCHES 4
#define SEEN_SLOTS 65536
#define ENOUGH_SLOTS 4096
#define LARGEST_LOG (4LL << 30)

struct watch {
    char log[PATH_MAX];
    char whole[PATH_MAX];  /* A file that is removed if an entry is lost. That works on a full disk too. */
    char enough[PATH_MAX]; /* A file that lists the folders of which the watch needs no more entries. */
    long enough_offset;
    uint64_t enough_keys[ENOUGH_SLOTS];
    unsigned entries;
};

/* preload.c sets these once, as the library is loaded. */
static struct watch watches[MOST_WATCHES];
static int watch_count;
static long process_id; /* A forked child goes on under its parent's. */
static bool is_python, is_first_rank;

/* What has been logged, as hashes. A collision or a race only makes a path be logged again. */
static uint64_t seen[SEEN_SLOTS];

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
