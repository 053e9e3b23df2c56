/* Which paths lie under the roots, and which files the job has written: as in _enable/roots.py. */
#include "hook.h"

enum { FOLDERS = 1 << 12, HASHES = 4 };

_Atomic uint8_t *marks;
_Atomic uint32_t *generation;
static _Atomic uint64_t outside[FOLDERS]; /* hashes of folders, as they were spelled */

static const char *after(const char *text) { return text + strlen(text) + 1; }

static int starts_with(const char *path, const char *prefix) {
    return !strncmp(path, prefix, strlen(prefix));
}

static int join(char into[PATH_MAX], const char *first, const char *between, const char *last) {
    if (strlen(first) + strlen(between) + strlen(last) >= PATH_MAX) return 0;
    return strcpy(stpcpy(stpcpy(into, first), between), last), 1;
}

/* Give a clean path under a root the root's real name. */
static int within(const Setup *in, const char *path, char name[PATH_MAX]) {
    for (const char *root = in->roots; *root; root = after(after(root))) {
        const char *real = after(root);
        size_t skip = starts_with(path, root) ? strlen(root) : 0;
        if (!skip && !starts_with(path, real)) continue;
        if (!join(name, skip ? real : "", "", path + skip)) return 0;
        for (const char *folder = in->excluded; *folder; folder = after(folder))
            if (starts_with(name, folder)) return 0;
        return 1;
    }
    return 0;
}

/* Like `locate`, for a path that names a root outright. That takes no system call. */
int locate_plain(const Setup *in, const char *path, char name[PATH_MAX]) {
    return !strstr(path, "/.") && !strstr(path, "//") && within(in, path, name);
}

int resolve_folder(const char *name, char real[PATH_MAX]) {
    char folder[PATH_MAX], resolved[PATH_MAX];
    const char *last = strrchr(name, '/');
    if (snprintf(folder, PATH_MAX, "%.*s/", (int)(last - name), name) >= PATH_MAX) return 0;
    return realpath(folder, resolved) && join(real, resolved[1] ? resolved : "", "", last);
}

static int locate_slowly(const Setup *in, int folder, const char *path, char name[PATH_MAX]) {
    char base[PATH_MAX] = "", whole[PATH_MAX];
    if (*path != '/') {
        snprintf(whole, PATH_MAX, "/proc/self/fd/%d", folder);
        if (folder == AT_FDCWD ? !getcwd(base, PATH_MAX) : readlink(whole, base, PATH_MAX - 1) < 0)
            return -1;
        if (*base != '/') return -1;
    }
    if (!join(whole, base, *base ? "/" : "", path)) return -1;
    if (locate_plain(in, whole, name)) return 1;
    return resolve_folder(whole, base) ? within(in, base, name) : -1;
}

int locate(const Setup *in, int folder, const char *path, char name[PATH_MAX]) {
    if (!in || !path) return 0;
    const char *last = strrchr(path, '/');
    uint64_t hash = xxh3(path, last ? last + 1 - path : 0) | 1;
    _Atomic uint64_t *known = &outside[hash / 2 % FOLDERS];
    int is_plain = *path == '/' || folder == AT_FDCWD;
    if (is_plain && atomic_load_explicit(known, memory_order_relaxed) == hash) return 0;
    int before = errno, found = locate_slowly(in, folder, path, name);
    if (!found && is_plain) *known = hash;
    errno = before;
    return found > 0;
}

void forget_folders(void) {
    for (int at = 0; at < FOLDERS; at++) atomic_store_explicit(&outside[at], 0, memory_order_relaxed);
}

static uint32_t crc32_backwards(const char *text, size_t size) {
    char reversed[PATH_MAX];
    size = LEAST(size, sizeof reversed);
    for (size_t at = 0; at < size; at++) reversed[at] = text[size - 1 - at];
    return crc32_of(reversed, size);
}

static int visit(const char *text, size_t size, int sets) {
    uint64_t first = crc32_of(text, size), step = 0;
    for (int number = 0; number < HASHES; number++) {
        _Atomic uint8_t *slot = &marks[(first + number * step) % SLOTS];
        if (sets && !is_dry_run) *slot = 1; /* whose shared memory is read-only */
        if (!*slot) return 0;
        if (!number) step = crc32_backwards(text, size);
    }
    return 1;
}

static size_t without_slashes(const char *name) {
    size_t size = strlen(name);
    while (size && name[size - 1] == '/') size--;
    return size;
}

void mark_path(const char *name) {
    visit(name, without_slashes(name), 1);
    if (!is_dry_run) marks[SLOTS] = 1;
}

int is_path_marked(const char *name) {
    for (size_t size = marks[SLOTS] ? strlen(name) : 0; size; size--)
        if ((!name[size] || name[size] == '/') && visit(name, size, 0)) return 1;
    return 0;
}

static int visit_inode(Mark mark, dev_t device, ino_t inode, int sets) {
    uint64_t text[] = {mark, device, inode};
    return visit((char *)text, sizeof text, sets);
}

void mark_inode(Mark mark, dev_t device, ino_t inode) { visit_inode(mark, device, inode, 1); }

int is_inode_marked(Mark mark, dev_t device, ino_t inode) {
    return visit_inode(mark, device, inode, 0);
}

/* Each of these offers some slots to the other nodes, and tells whether they have them already. */
static int offer_slot(size_t slot) {
    uint8_t found = 0;
    atomic_compare_exchange_strong(&marks[OFFERS_AT + slot], &found, OFFERED);
    return found == TOLD;
}

static int offer(const char *text, size_t size) {
    uint64_t first = crc32_of(text, size), step = crc32_backwards(text, size);
    int is_told = 1;
    for (int number = 0; number < HASHES; number++) is_told &= offer_slot((first + number * step) % SLOTS);
    return is_told;
}

int offer_any_path(void) { return offer_slot(SLOTS); }

int offer_path(const char *name) { return offer(name, without_slashes(name)); }

int offer_inode(Mark mark, dev_t device, ino_t inode) {
    uint64_t text[] = {mark, device, inode};
    return offer((char *)text, sizeof text);
}
