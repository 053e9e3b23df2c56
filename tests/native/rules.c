/* The rules in the extension's headers, as functions that ctypes can call. */
#include "../../ssdcache/_native/hook/hook.h"

uint64_t version(int64_t size, int64_t mtime, int64_t ctime) {
    return mounted_version((Stamp){size, mtime, ctime});
}

uint64_t old_version(int64_t size, int64_t mtime) { return version_without_ctime((Stamp){size, mtime}); }

uint64_t version_at(const char *path) {
    struct stat status;
    return stat(path, &status) ? 0 : version_of(&status);
}

uint64_t is_same(const Stamp *one, const Stamp *other) { return is_same_stamp(*one, *other); }

uint64_t changed_since(uint64_t version, int64_t time) { return has_ctime_since(version, time); }

uint64_t holds(const Row *row, uint64_t since, uint64_t until) { return is_fresh(row, since, until); }

void key(const char *path, uint8_t *into) { key_of(path, strlen(path), into); }
