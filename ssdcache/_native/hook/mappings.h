/* What mappings.c, regions.c and watcher.c share. */
#include "hook.h"

/* Each takes two of the process's 65,530 regions, and more while it is partly moved. */
enum { MOST_MAPPINGS = 8192, MOST_REGIONS = 32768 };

typedef struct {
    uint16_t pages; /* that the job was last seen to have touched */
    uint16_t pages_before; /* likewise, when it was moved */
    uint8_t is_moved;
} Stretch;

typedef struct Mapping {
    char *at;
    int64_t size, offset, made_at, scanned, moved, copied;
    int protection, is_private;
    char *anchor; /* a second mapping of the source, which takes this one's place to undo a move */
    int is_movable, is_given_back;
    Origin origin;
    ino_t local_inode;
    File *file;
    struct Mapping *next; /* once it is dropped */
    int64_t first, count; /* of the file's parts */
    Stretch stretches[];
} Mapping;

/* Its holder must not allocate, since an allocator may be waiting for it in `munmap`. */
extern pthread_mutex_t mappings_lock;
extern Mapping *mappings[MOST_MAPPINGS]; /* by address */
extern _Atomic int mapping_count;

/* All of these need the lock. */
void move(const Setup *, Mapping *, int local, int is_new);
void move_back(Mapping *);
void move_back_marked(void);
int64_t scan(const Setup *, Mapping *, int64_t from, int64_t count, int64_t step);
int may_move(const File *);
void forget_regions(void);
int is_intact(const Mapping *, int is_to_move);
int start_watching(const Setup *);
void reset_watcher(void);
