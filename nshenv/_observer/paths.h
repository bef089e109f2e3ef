/* Text and paths for the native library, with no allocation and no call of a function that it wraps. */
#pragma once
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A function with a path on its stack is not inlined, so that a small stack never holds two. */
#define NOINLINE __attribute__((noinline))
#define LOAD(place) __atomic_load_n(place, __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_RELAXED)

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
