/* Telling a job's other nodes of a change before it is made: as in _enable/telling.py.

   The writer *offers* slots of the Bloom filter, and the node server sets them in the other nodes'
   filters. It waits for that unless the file is new, for no node caches a file while it is *young*. */
#include "hook.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#define TOLD_WITHIN (10000 * MS)

static _Atomic int owes_a_wait; /* there was no filler yet, and only Python can start one */

static uint64_t hash_of(const char *path) { return xxh3(path, strlen(path)); }

int is_too_young(const Setup *in, uint64_t version) {
    return board[PEERS] && has_ctime_since(version, MOST(in->began - CLOCK_TICK, now() - YOUNG_FOR));
}

/* Its descriptors may still show the old version, from attributes that this node has cached. */
int is_changed_elsewhere(const File *file) {
    return board[PEERS] && is_inode_marked(CHANGED_ELSEWHERE, file->version, 0);
}

/* Device numbers differ between nodes, and a file that is about to be made has only its path. */
int is_rewritten_elsewhere(const File *file) {
    return board[PEERS] && (is_inode_marked(REWRITTEN_ELSEWHERE, hash_of(file->path), 0) ||
                            is_inode_marked(REWRITTEN_ELSEWHERE, 0, file->inode));
}

static void tell(const Setup *in, int waits) {
    int line = open_note(in, &(File){.path = ""}, TELL, waits, -1, NULL, 0);
    if (waits && has_listener()) owes_a_wait = 1;
    else if (waits && line >= 0) await_the_filler(line, now() + TOLD_WITHIN, 0);
    if (line >= 0) close(line);
}

/* The node serves and hears the others only while it has a filler. */
void keep_the_filler(const Setup *in) {
    if (!in || !board[PEERS] || is_dry_run) return;
    if (!has_listener() && atomic_exchange(&owes_a_wait, 0)) tell(in, 1);
    else if (!is_filler_working()) tell(in, 0);
}

/* A link under a root may lead to a file outside, but not to one that only this node has. */
static int may_be_linked(int folder, const char *path, const struct stat *status) {
    struct statfs about;
    if (is_inode_marked(HOLDS_A_ROOT, status->st_dev, 0) || (folder != AT_FDCWD && *path != '/')) return 1;
    if (statfs(path, &about)) return 1;
    uint32_t kind = about.f_type;
    return kind != TMPFS_MAGIC && kind != OVERLAYFS_SUPER_MAGIC && kind != EXT4_SUPER_MAGIC &&
           kind != XFS_SUPER_MAGIC && kind != BTRFS_SUPER_MAGIC;
}

/* `names` are the file's under a root, and end with a null. `status` is null if it is not there. */
void tell_other_nodes(const Setup *in, int folder, const char *path, const char *const *names,
                      const struct stat *status, int is_in_place) {
    if (!board[PEERS] || (!*names && !may_be_linked(folder, path, status))) return;
    int64_t began = in->began - CLOCK_TICK;
    int is_file = status && S_ISREG(status->st_mode), is_told = offer_any_path();
    if (!status) mark_inode(CREATED, hash_of(*names), 0);
    /* A node that had not yet begun would not have taken it for young. */
    int is_new = !status || (is_file && *names && board[PEERS] != MEETING && NANOSECONDS(status->st_mtim) >= began &&
                             is_inode_marked(CREATED, hash_of(*names), 0));
    for (; *names; names++) {
        is_told &= offer_path(*names);
        if (is_in_place) is_told &= offer_inode(REWRITTEN_ELSEWHERE, hash_of(*names), 0);
    }
    if (is_file && is_in_place) is_told &= offer_inode(REWRITTEN_ELSEWHERE, 0, status->st_ino);
    /* Once they know of a file, they cache none of the job's own versions of it. */
    if (is_file && !is_new && !(is_told && NANOSECONDS(status->st_ctim) >= began)) {
        uint64_t version = version_of(status);
        is_told &= offer_inode(OUTDATED, version, 0) & offer_inode(CHANGED_ELSEWHERE, version, 0);
        if (is_in_place) is_told &= offer_inode(WRITTEN, version, status->st_ino);
    }
    if (!is_told && (!is_new || !atomic_exchange(&board[HAS_OFFERS], 1))) tell(in, !is_new);
}
