/* Reading one file of a mount, as `Posix.read` does, or a range of an open one. Nothing here touches Python. */
#include <stdint.h>
#include <sys/types.h>

#include "version.h"

/* Outcomes besides 0 and an errno. */
enum { CHANGED = -1, UNUSUAL = -2 };

enum { VERSION_ONLY = -2 }; /* as a file's `largest`: do as `Posix.look_again` does */

/* How to find out whether a file changed while it was read. `Posix.read` has the reasons. */
typedef enum { BY_SIZE, AFTER_CLOSE, FROM_SERVER } Recheck;

typedef struct {
    dev_t device;
    Recheck recheck;
    int is_direct; /* its files are read past the page cache */
} Mount;

typedef struct {
    int descriptor;
    int64_t start, total; /* `total` is the size that the file must have afterwards, or -1 */
} Range;

typedef struct {
    const char *path; /* or null, to read `largest` bytes of the `range` */
    Range range;
    int follows_links;
    int64_t largest; /* a larger file is only looked at */
    const Mount *mounts;
    size_t mount_count;

    int outcome;
    _Atomic int64_t size; /* the only result that may be looked at while it is being read */
    Stamp stamp;          /* from before the read */
    char *data;           /* from malloc, if it was read */
    uint64_t version, checksum;
} File;

void read_file(File *file);
