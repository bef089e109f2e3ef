/* The guard of a rerun: which files may be changed, and which programs may start. */
#pragma once
#include <elf.h>

#include "log.h"

/* Older headers lack this number. */
#ifndef SYS_statx
#ifdef __x86_64__
#define SYS_statx 332
#else
#define SYS_statx 291
#endif
#endif

#define LARGEST_LOCK 256
#define STATX_BIRTH 0x800
#define LONGEST_VARIABLE 131072

/* A copy of the guard's variable, with a rule on each line, which originals.py describes. Empty outside a rerun. */
static char guard_variable[LONGEST_VARIABLE];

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

/* duckdb writes each change to such a file first, and the next reader of the database takes it in. */
static bool is_log_of_input(const char *path) {
    if (!ends_with(path, ".wal")) return false;
    size_t length;
    for (const char *rule = NULL; (rule = next_rule(rule, 'I', &length));)
        if (!strncmp(path, rule, length) && (path[length] == '/' || !strcmp(path + length, ".wal"))) return true;
    return false;
}

static bool is_of_original(char kind, const char *path) {
    if (is_within_rule('O', path)) return false;
    struct stat info;
    bool exists = !stat_at(AT_FDCWD, path, &info, AT_SYMLINK_NOFOLLOW);
    if (exists && kind == MADE) return false; /* The call fails by itself, in the way that the program expects. */
    /* A reader of an sqlite database makes or opens these beside it, and may remove an empty log. */
    bool is_of_sqlite = ends_with(path, "-wal") || ends_with(path, "-shm");
    if (is_of_sqlite && (!exists || kind == UPDATED || !info.st_size)) return false;
    if (!exists && kind != REMOVED && is_log_of_input(path)) return true;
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

static bool holds_sqlite(int descriptor) {
    char head[16] = "";
    syscall(SYS_pread64, descriptor, head, sizeof head, 0L);
    return !memcmp(head, "SQLite format 3", sizeof head);
}

static bool is_sqlite(const char *path) {
    int descriptor = open_own(AT_FDCWD, path, O_RDONLY);
    bool is = holds_sqlite(descriptor);
    syscall(SYS_close, descriptor);
    return is;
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
