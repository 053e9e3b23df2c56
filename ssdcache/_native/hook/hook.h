/* The door for libraries that open files in C.

   This code runs on any thread, with or without the GIL. So it runs no Python (but in the dry run),
   stores no bytes in the cache, and waits for nobody without a deadline. Whatever fails, the script's
   own call is made as it was given. It keeps no descriptor of the cache past a batch, and trusts no
   descriptor's number without its device and inode, or a checksum.

   A read     `fstat` shows that the descriptor still has its version. The bytes come from a row of
              that version, checked by slices, or else from the descriptor.
   A miss     The filler gets a *note*, and is lent the descriptor. It reads through the page cache,
              so the source sends each byte once, and then asks whether the version still holds.
   A mapping  It starts on the source. A thread counts its touched pages, and maps checked parts over
              it. A second mapping of the source is kept, to undo that.
   A write    The writer first marks the path, inode and version in a Bloom filter that the job
              shares, and waits until every process has moved its mappings back.
   A copy     A sample's is an anonymous file or, for Python's `open`, plain memory until a
              descriptor is needed.
   A listing  Threads in C list ahead, since one that took the GIL would make the walker wait. The
              entries are replayed to the real `scandir`. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "../row.h"
#include "../version.h"

#define MIB (1 << 20)
#define MS 1000000LL
#define CLOCK_TICK (20 * MS) /* a write this close to some moment may get an earlier time */
#define CLOCK_SLACK (1000 * MS) /* as in _run/state.py */
#define YOUNG_FOR (5000 * MS) /* as in _enable/board.py */
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

/* As in _store/entry.py and _store/slices.py. */
enum { PART_SIZE = 4 * MIB, LARGEST_PACKED = 8 * MIB, SLICE = 16 << 10 };
/* As in _enable/board.py and notes.py. */
enum { READ_BYTES, SOURCE_BYTES, WAITED, BUSY_AT, FILLED, WRITING_UNTIL, IS_OWED, STARTED_AT, STARTS,
       UNSERVED, LARGEST_UNSERVED, ALL_READ, LENT, FETCHED, CHARGED, ALL_MISSED,
       LATER_EPOCHS, LISTENS_SINCE, PEERS, FILLER, CLUSTER, HAS_OFFERS, FROM_PEERS, CHARGED_TO_PEERS,
       PEER_BYTES, MAPPED_READ, EARLY_LOOKS, SMALL_READS, SOURCE_PACE, PEER_PACE };
enum { NO_PEERS, MEETING, MET, ALONE, STARTING = -1 };
enum { TALLIES_AT = 512, TALLIES = 1 << 15 }; /* the rest of the board */
enum { USED = 1, MISSED = 2, OWED = 4, NEEDS_A_FILE = 8, UNCHECKED = 16, RELEASE = 32, STATUS = 128,
       BRING = 256, RELAY = 512, MAPPED = 1024, TELL = 2048 };
enum { PRIVATE = 1, WRITABLE = 2 };
enum { REFUSED, GRANTED, SENT_BY_A_PEER };
typedef struct {
    int64_t start, stop, detail;
} Span;
enum { WAS_WRITTEN, MAPPED_TO_WRITE, UNMOVABLE, DIRECT, CHANGED };
enum { OWED_SHARE = 4, UNREAD_SHARE_LATER = 11, ALWAYS_WHOLE = 128 << 10 };
/* As in _run/state.py and _run/counters.py. */
enum { RUN_STARTED, RUN_SINCE, RUN_CLOSED, RUN_WANTS_STATUSES = 11 };
/* As in _run/memory.py and _run/misses.py. */
enum { MISSES_AT = 289 << 10, MISS_SLOTS = 64 };
typedef struct {
    int64_t size;
    char path[496];
} Miss;
enum { HITS, MISSES, BYTES_READ, BYTES_MISSED, BYTES_FETCHED, SOURCE_WAIT, MISSED_FROM_PEERS,
       BYTES_FROM_PEERS, COUNTS };

typedef _Atomic int64_t Word;

/* What is enabled. It is replaced whole and never freed, since another thread may be using it. */
typedef struct {
    const char *roots;    /* each root and its real path, with slashes and NULs; then another NUL */
    const char *excluded; /* folders, likewise */
    const char *cache, *filler, *unserved, *watchers, *pins; /* paths */
    int64_t began, booted;
    uint64_t mounts; /* a hash of the devices under the roots */
    int is_immutable;
    Word *run, *counts[COUNTS]; /* null until the process has a cache */
} Setup;
extern const Setup *_Atomic setup;
extern Word *board;
extern _Atomic uint8_t *marks;
extern _Atomic int is_worker, is_dry_run;
extern _Thread_local int is_loading;
extern _Atomic pid_t own_pid; /* which the child of a vfork, in the same memory, does not have */

static inline int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return NANOSECONDS(time);
}

static inline uint64_t version_of(const struct stat *status) { return mounted_version(stamp_of(status)); }

static inline int is_in_sample(void) { return is_worker || is_loading; }

/* Our locks refuse their own holder, which a signal handler may be. */
static inline int take(pthread_mutex_t *lock) { return !pthread_mutex_lock(lock); }

/* Where a read's bytes came from. A prefetched copy counts as cached after its first use. */
typedef enum { CACHED, PREFETCHED, PREFETCHED_FROM_A_PEER, RELAYED, UNCACHED } Origin;

/* A stretch of a file that has one checksum in the cache: all of a packed file, or a part. */
typedef struct {
    uint64_t pack, checksum;
    int64_t at, start; /* where it lies in the cache's file, and in the source's */
    uint32_t length;
    uint8_t kind, is_unread, origin;
} Unit;

typedef struct {
    Unit unit;                /* under `files_lock`, as is `missed_at` */
    int64_t missed_at;        /* when the index last had no row */
    uint64_t *_Atomic sums;   /* the unit's length, then a checksum for each slice */
    _Atomic int64_t not_brought_at, not_relayed_at; /* when the filler last refused */
    _Atomic uint8_t is_owed, is_checked;
} Part;

typedef enum { SOURCE, IN_MEMORY, LOCAL } Holding;

/* One version of a file under a root, as some descriptors and mappings have it. */
typedef struct {
    _Atomic int users, noted, is_named, is_lent;
    _Atomic int is_orphan; /* a copy whose file can no longer be opened */
    pthread_t opener;      /* of a copy */
    Holding holding; /* what the descriptors are of: the source's file, or a copy */
    dev_t device;
    ino_t inode;
    int64_t size;
    Stamp stamp; /* of the source's file, unless this is a copy */
    _Atomic int64_t opened_at, local_modified, cursor;
    _Atomic int64_t read_until, way, steps; /* of the latest reads that have gone onward */
    _Atomic uint64_t local_pack;
    _Atomic int is_brief; /* a sample's small file, which does not need a file of its own */
    uint64_t version;
    uint8_t key[KEY];
    char *path; /* with its folder's links resolved */
    int64_t part_count;
    Part parts[];
} File;

/* paths.c */
int locate(const Setup *, int folder, const char *path, char name[PATH_MAX]);
int locate_plain(const Setup *, const char *path, char name[PATH_MAX]);
int resolve_folder(const char *name, char real[PATH_MAX]);
void forget_folders(void);
void mark_path(const char *name);
int is_path_marked(const char *name);
typedef enum { WRITTEN = 'w', WRITABLY_MAPPED = 'm', MOVED = 'v', LENT_OUT = 'l', OUTDATED = 'o',
               CREATED = 'c', HOLDS_A_ROOT = 'h', CHANGED_ELSEWHERE = 'e', REWRITTEN_ELSEWHERE = 'r' } Mark;
void mark_inode(Mark, dev_t, ino_t);
int is_inode_marked(Mark, dev_t, ino_t);
int offer_any_path(void), offer_path(const char *name), offer_inode(Mark, dev_t, ino_t);
extern _Atomic uint32_t *generation;

/* files.c */
extern pthread_mutex_t files_lock;
extern _Atomic int64_t copied_files, copied_bytes, remembered_bytes;
int has_stamp(const File *, const struct stat *);
File *new_file(const char *path, int64_t size, uint64_t version);
File *source_file(const char *path, const struct stat *);
void let_go(File *);
void track(int descriptor, File *);
int is_tracked(int descriptor);
int is_a_copy(int descriptor);
File *tracked(int descriptor, int *is_same);
int highest_tracked(void);
void forget_files(void);

/* cached.c */
int find_whole(const Setup *, const uint8_t key[KEY], int64_t patience, Row *);
void use_row(const Setup *, File *, const Row *);
int find_unit(const Setup *, File *, int64_t position, int64_t patience, Unit *);
void look_again(File *, int64_t part);
int read_unit(const Setup *, File *, const Unit *, char *into, int64_t start, int64_t stop);
int saved_status(const Setup *, const char *name, uint64_t version, struct stat *);
int descriptor_of(const char *bytes, int64_t size);
int copy_to_memory(const Setup *, File *, Origin *);
int open_checked(const Setup *, File *, int64_t first, int64_t last, int64_t budget);

/* kept.c */
enum { THE_INDEX }; /* in place of a pack's id */
void begin_keeping(const Setup *), pause_keeping(void), end_keeping(void), end_keeping_in_child(void);
int kept_file(uint64_t id, off_t *size);
void close_or_keep(uint64_t id, int descriptor);

/* notes.c */
void count_bytes(const Setup *, int64_t size, Origin, int64_t waited);
void uncount_bytes(const Setup *, int64_t size);
void count_file(const Setup *, int is_miss);
void report_miss(const Setup *, const File *);
void note(const Setup *, File *, int what, int64_t part, int descriptor);
int open_note(const Setup *, File *, int what, int64_t part, int lent, const void *more, size_t size);
int is_the_jobs_own(const Setup *, const File *);
void note_status(const Setup *, const char *name, uint64_t version, const struct stat *);
int pin_in_run(const Setup *, uint64_t pack);
void note_use(const Setup *, File *, uint64_t pack);
void note_fetched(const Setup *, File *, int64_t position, int64_t size);
void name_unserved(const Setup *, File *, int reason);
void take_back(const Setup *, const char *path, int is_for_good);
int take_listener(void), has_listener(void);
extern _Atomic int64_t read_here; /* by this process, and by those that it was forked from */

/* peers.c */
int is_filler_working(void);
int await_the_filler(int line, int64_t deadline, int heeds_signals);
int64_t follow_read(File *, int64_t start, int64_t stop);
int await_part(const Setup *, File *, int64_t position, int64_t stop, int64_t way);
int relay(const Setup *, File *, char *into, int64_t start, int64_t stop);
void note_pace(int word, int64_t size, int64_t taken);
int await_mapping(const Setup *, File *, int64_t start, int64_t stop, int traits);

/* telling.c */
int is_too_young(const Setup *, uint64_t version);
int is_changed_elsewhere(const File *), is_rewritten_elsewhere(const File *);
void keep_the_filler(const Setup *);
void tell_other_nodes(const Setup *, int folder, const char *path, const char *const *names,
                      const struct stat *, int is_in_place);

/* opens.c, changes.c */
int reopen(int descriptor, int flags);
int duplicated(int descriptor, int copy);
File *take_up(const Setup *, int descriptor, const char *name, int flags, int64_t opened_at);
int our_openat(int folder, const char *path, int flags, mode_t mode);
void will_change(int folder, const char *path, int is_in_place);

/* copies.c */
extern pthread_mutex_t position_lock; /* held to move a copy's position, or to replace the copy */
int fresh_row(const Setup *, const char *name, int64_t patience, Row *);
int fresh_copy(const Setup *, const char *name, int flags, int64_t patience);
int read_packed(const Setup *, const char *name, const Row *, char *into);
void adopt_copy(int descriptor, File *, Holding);
int open_same_version(const File *);
int is_outdated(const File *copy);
void become_the_source(const Setup *, int descriptor, File *);
File *up_to_date(const Setup *, int descriptor, int *is_same);
void end_copies(const Setup *, int (*is_due)(const File *copy));
void end_batch(const Setup *);

/* locks.c */
enum { FLOCKED = 1, LOCKED = 2 };
int locks_on(const File *);
int is_locked(const char *name, uint64_t version);

/* reads.c, stats.c */
ssize_t our_read(int descriptor, void *into, size_t size);
void note_suffix(const char *name);
int checked_row(const Setup *, const char *name, char real[PATH_MAX], Row *);
int sample_status(const Setup *, const char *name, int may_ask, struct stat *);

/* mappings.c, watcher.c */
void move_back_written(void);
void announce_write(const Setup *, dev_t, ino_t);
void recall_mappings(_Atomic uint32_t *generation, int lock_file);
void look_for_writes(int most);
int has_mappings(void);
void count_mappings(void);
void drop_mappings(void);
void mappings_before_fork(void), mappings_in_parent(void), mappings_in_child(void);
void watch_again(void);

/* slots.c, functions.c */
typedef struct {
    const char *name;
    void *ours;
} Hook;
extern const Hook path_hooks[], stat_hooks[], open_hooks[], read_hooks[], stream_hooks[];
extern const Hook change_hooks[], lock_hooks[], mapping_hooks[], wait_hooks[], folder_hooks[];
extern const void *in_the_interpreter; /* an address */
void hook_new_libraries(void);
int can_ask_python(void);
void ask_for_the_filler(void);
int ask_the_spy(const char *name, char stand_in[PATH_MAX]);

/* As in _base/marks.py. */
enum { SLOTS = 1 << 22, GENERATION_AT = SLOTS + 4, OFFERS_AT = SLOTS + 8, MARKS_SIZE = 2 * OFFERS_AT };
enum { OFFERED = 1, TOLD = 2 };
