/* The index and packs, kept open from one sample of a batch to the next, for one thread at a time.

   The script may have closed such a descriptor and used its number again. What is read from it then
   fails its checksum, and it is not ours to close. */
#include "hook.h"

enum { KEPT = 32 };
#define KEPT_FOR (20 * MS) /* since the files may have been replaced */

static struct {
    uint64_t id;
    int descriptor; /* plus one */
    struct stat status;
} kept[KEPT];
static const Setup *kept_for;
static int64_t kept_since;
static atomic_flag is_taken = ATOMIC_FLAG_INIT;
static _Thread_local int is_keeper;

static int place_of(uint64_t id) { return id == THE_INDEX ? 0 : 1 + id % (KEPT - 1); }

static void drop(int place) {
    struct stat status;
    int descriptor = kept[place].descriptor - 1;
    kept[place].descriptor = 0;
    if (descriptor >= 0 && !fstat(descriptor, &status) && status.st_ino == kept[place].status.st_ino &&
        status.st_dev == kept[place].status.st_dev)
        close(descriptor);
}

static void drop_all(void) {
    for (int place = 0; kept_for && place < KEPT; place++) drop(place);
    kept_for = NULL;
}

void begin_keeping(const Setup *in) {
    if (!is_loading || atomic_flag_test_and_set(&is_taken)) return;
    int64_t time = now();
    if (in != kept_for || (uint64_t)(time - kept_since) > KEPT_FOR) drop_all(), kept_for = in, kept_since = time;
    is_keeper = 1;
}

void pause_keeping(void) {
    if (is_keeper) is_keeper = 0, atomic_flag_clear(&is_taken);
}

/* If another thread is using them, that one will close them at the end of its own batch. */
void end_keeping(void) {
    if (!atomic_flag_test_and_set(&is_taken)) drop_all(), atomic_flag_clear(&is_taken);
}

void end_keeping_in_child(void) { atomic_flag_clear(&is_taken), end_keeping(); }

int kept_file(uint64_t id, off_t *size) {
    int place = place_of(id);
    if (!is_keeper || kept[place].id != id) return -1;
    if (size) *size = kept[place].status.st_size;
    return kept[place].descriptor - 1;
}

/* Close a file of the cache, unless it can be kept. */
void close_or_keep(uint64_t id, int descriptor) {
    int place = place_of(id);
    if (descriptor < 0 || descriptor == kept_file(id, NULL)) return;
    if (is_keeper && !kept[place].descriptor && !fstat(descriptor, &kept[place].status))
        kept[place].id = id, kept[place].descriptor = descriptor + 1;
    else
        close(descriptor);
}
