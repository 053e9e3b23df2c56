/* Finding a file's bytes in the cache folder, and checking them: as _store does. */
#include "hook.h"

#include <signal.h>
#include <sys/syscall.h>

enum { MOST_MISSES = 256, LONGEST_SUFFIX = 32 };
enum { MOST_REMEMBERED = 32 * MIB, MOST_COPIED = 256 * MIB };
#define LOOK_AGAIN_AFTER (20 * MS)

/* As `Blocks.key_at`. A part outside a standalone file has 0 for its `pack`. */
static void part_key(const File *file, uint64_t pack, int64_t number, uint8_t key[KEY]) {
    char text[KEY + 72];
    memcpy(text, file->key, KEY);
    int size = snprintf(text + KEY, sizeof text - KEY, "%s %llu %llu %lld", pack ? "" : "2",
                        (unsigned long long)pack, (unsigned long long)file->version, (long long)number);
    key_of(text, KEY + size, key);
}

/* Only a file of our own counts, since anyone may have put a folder there. */
static int open_ours(const char *path, int flags, struct stat *status) {
    int descriptor = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0 || (!fstat(descriptor, status) && status->st_uid == geteuid()))
        return descriptor;
    close(descriptor);
    return -1;
}

static Table open_index(const Setup *in, int flags) {
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, PATH_MAX, "%s/index", in->cache);
    int descriptor = open_ours(path, flags, &status);
    if (descriptor >= 0) posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    return (Table){descriptor, descriptor < 0 ? 0 : status.st_size / BUCKET};
}

static void close_index(Table index) {
    if (index.descriptor >= 0) close(index.descriptor);
}

/* Return the offset of a key's sound row, or -1 with a row of zeros. */
static off_t find(Table index, const uint8_t key[KEY], Row *row) {
    Item item = {0};
    memcpy(item.row.key, key, KEY);
    find_item(&index, &item);
    *row = item.is_sound ? item.row : (Row){0};
    return item.is_sound ? item.slot : -1;
}

/* A claim says that it is being fetched ahead. Asking the source too would make that two copies. */
int find_whole(const Setup *in, const uint8_t key[KEY], int64_t patience, Row *row) {
    for (int64_t began = now(), waited = 0;; waited = now() - began) {
        off_t size = 0;
        int kept = kept_file(THE_INDEX, &size);
        Table index = kept < 0 ? open_index(in, O_RDONLY) : (Table){kept, size / BUCKET};
        find(index, key, row);
        close_or_keep(THE_INDEX, index.descriptor);
        int is_coming = row->claimant && waited < patience && waited >= 0 &&
                        now() / (1000 * MS) - row->claimed < 5 && !kill(row->claimant, 0);
        if (!is_coming) {
            if (waited) count_bytes(in, 0, PREFETCHED, waited);
            return row->kind != ABSENT;
        }
        usleep(LEAST(1000 + waited / 4000, 20000));
    }
}

/* As `RunState.is_first_use`. */
static Origin origin_of(const Setup *in, const Row *row) {
    if (!row->unread || !in->run) return CACHED;
    int64_t started = in->run[RUN_STARTED];
    int has_our_mark = !in->run[RUN_SINCE] && row->unread == 2 + started % 254;
    if ((int64_t)row->checked < started && !has_our_mark) return CACHED;
    return row->unread > 1 ? PREFETCHED_FROM_A_PEER : PREFETCHED;
}

static Unit unit_of(const Setup *in, const Row *row, int64_t start) {
    int64_t at = row->kind == PART ? (int64_t)row->offset * PART_SIZE : row->offset;
    return (Unit){row->pack, row->checksum, at, start, row->length, row->kind, row->unread,
                  origin_of(in, row)};
}

static int64_t part_length(const File *file, int64_t number) {
    return LEAST(PART_SIZE, file->size - number * PART_SIZE);
}

static int is_of(const File *file, const Row *whole) {
    return whole->version == file->version && (int64_t)whole->length == file->size;
}

/* As `Posix.is_upgrade`. A standalone file's parts need new keys, which is the filler's work. */
static int is_of_before_ctimes(const File *file, const Row *whole) {
    return whole->kind == PACKED && file->stamp.ctime && file->stamp.ctime <= (int64_t)whole->checked &&
           whole->version == version_without_ctime(file->stamp);
}

static Unit look_up(const Setup *in, File *file, int64_t number, int64_t patience) {
    Row whole, part;
    uint8_t key[KEY];
    find_whole(in, file->key, patience, &whole);
    if (is_of(file, &whole) && (whole.kind == PACKED || whole.kind == OVERFLOWED))
        return unit_of(in, &whole, 0);
    if (is_of_before_ctimes(file, &whole)) return unit_of(in, &whole, 0);
    int is_standalone = is_of(file, &whole) && whole.kind == STANDALONE;
    if (!is_standalone && file->size <= LARGEST_PACKED) return (Unit){0};
    part_key(file, is_standalone ? whole.pack : 0, number, key);
    if (!find_whole(in, key, patience, &part) || (int64_t)part.length != part_length(file, number))
        return (Unit){0};
    return unit_of(in, &part, number * PART_SIZE);
}

static void remember(Part *part, Unit unit) {
    if (!take(&files_lock)) return;
    part->unit = unit, part->missed_at = unit.kind == ABSENT ? now() : 0;
    pthread_mutex_unlock(&files_lock);
}

/* Spare `find_unit` a second search for a row that the caller has found. */
void use_row(const Setup *in, File *file, const Row *row) {
    if (row->kind == PACKED || row->kind == OVERFLOWED) remember(file->parts, unit_of(in, row, 0));
    if (row->kind == PACKED) note_use(in, file, row->pack);
}

int find_unit(const Setup *in, File *file, int64_t position, int64_t patience, Unit *unit) {
    Part *part = &file->parts[position / PART_SIZE];
    if (!take(&files_lock)) return 0;
    int64_t missed_at = part->missed_at;
    *unit = part->unit;
    pthread_mutex_unlock(&files_lock);
    if (unit->kind == ABSENT && (uint64_t)(now() - missed_at) > LOOK_AGAIN_AFTER) {
        remember(part, *unit = look_up(in, file, position / PART_SIZE, patience));
        if (unit->kind != ABSENT && unit->kind != OVERFLOWED) note_use(in, file, unit->pack);
    }
    return unit->kind != ABSENT;
}

void look_again(File *file, int64_t number) {
    if (!take(&files_lock)) return;
    file->parts[number].missed_at = 0;
    pthread_mutex_unlock(&files_lock);
}

/* As `standalone` in _store/layout.py: the last two endings of the name, if they are short. */
static void add_endings(char *into, const char *path) {
    const char *name = strrchr(path, '/'), *last = strrchr(name, '.');
    const char *dots[] = {last ? memrchr(name, '.', last - name) : NULL, last};
    for (int number = 0; number < 2; number++) {
        size_t size = dots[number] ? 1 + strcspn(dots[number] + 1, ".") : 0;
        if (size && size <= 1 + LONGEST_SUFFIX) strncat(into, dots[number], size);
    }
}

static int open_pack(const Setup *in, const File *file, uint64_t pack, int kind, struct stat *is) {
    char path[PATH_MAX + 2 * LONGEST_SUFFIX + 2];
    snprintf(path, PATH_MAX, "%s/%s/%016llx%s", in->cache, kind == OVERFLOWED ? "stream" : "packs",
             (unsigned long long)pack, kind == PART ? "-file" : ".pack");
    if (kind == PART) add_endings(path, file->path);
    return is ? open_ours(path, O_RDONLY, is) : open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static int read_whole(int pack, const Unit *unit, void *into) {
    return pread(pack, into, unit->length, unit->at) == unit->length &&
           xxh3(into, unit->length) == unit->checksum;
}

/* Read something of our own that is stored as a small file is. */
static int read_saved(const Setup *in, const char *title, uint64_t version, void *into, size_t size) {
    uint8_t key[KEY];
    Row row;
    key_of(title, strlen(title), key);
    if (!find_whole(in, key, 0, &row) || row.kind != PACKED || row.length != size || row.version != version)
        return 0;
    Unit saved = unit_of(in, &row, 0);
    int pack = open_pack(in, NULL, row.pack, PACKED, NULL), is_sound = read_whole(pack, &saved, into);
    if (pack >= 0) close(pack);
    return is_sound;
}

static int saved_sums(const Setup *in, const Unit *unit, uint64_t *sums) {
    char title[64];
    sprintf(title, "SLICES %u %llu", unit->length, (unsigned long long)unit->checksum);
    return read_saved(in, title, 0, sums, (unit->length + SLICE - 1) / SLICE * sizeof *sums);
}

int saved_status(const Setup *in, const char *name, uint64_t version, struct stat *status) {
    char title[PATH_MAX + 8];
    snprintf(title, sizeof title, "STAT %s", name);
    return read_saved(in, title, version ^ in->mounts, status, sizeof *status);
}

static uint64_t *load_sums(const Setup *in, File *file, const Unit *unit, int pack) {
    uint64_t *sums = malloc((2 + unit->length / SLICE) * sizeof *sums);
    if (!sums) return NULL;
    sums[0] = unit->length;
    if (unit->length > MIB && saved_sums(in, unit, sums + 1)) return sums;
    char *bytes = malloc(unit->length);
    int is_sound = bytes && read_whole(pack, unit, bytes);
    for (uint32_t at = 0; is_sound && at < unit->length; at += SLICE)
        sums[1 + at / SLICE] = xxh3(bytes + at, LEAST(SLICE, unit->length - at));
    free(bytes);
    if (!is_sound) return free(sums), NULL;
    if (unit->length > MIB && unit->kind != OVERFLOWED) note(in, file, UNCHECKED, -1, -1);
    return sums;
}

/* Whole slices go straight to the caller, and one that juts out goes through our own memory. */
static int read_slices(int pack, const Unit *unit, const uint64_t *sums, char *into, int64_t start,
                       int64_t stop) {
    char edge[SLICE];
    for (int64_t at = start; at < stop;) {
        int64_t first = at - at % SLICE, last = stop == unit->length ? stop : stop - stop % SLICE;
        int is_edge = first < at || last <= first;
        size_t size = is_edge ? LEAST((size_t)(unit->length - first), sizeof edge) : LEAST(last - first, 16 * SLICE);
        char *bytes = is_edge ? edge : into + (at - start);
        if (pread(pack, bytes, size, unit->at + first) != (ssize_t)size) return 0;
        last = first + size;
        for (int64_t slice = first; slice < last; slice += SLICE)
            if (xxh3(bytes + (slice - first), LEAST(SLICE, last - slice)) != sums[slice / SLICE])
                return 0;
        if (is_edge) memcpy(into + (at - start), edge + (at - first), LEAST(last, stop) - at);
        at = last;
    }
    return 1;
}

static int read_some(const Setup *in, File *file, const Unit *unit, int pack, char *into,
                     int64_t start, int64_t stop) {
    Part *part = &file->parts[unit->start / PART_SIZE];
    uint64_t *sums = part->sums, *none = NULL;
    if (sums && sums[0] == unit->length) return read_slices(pack, unit, sums + 1, into, start, stop);
    if (!(sums = load_sums(in, file, unit, pack))) return 0;
    int is_sound = read_slices(pack, unit, sums + 1, into, start, stop);
    if (remembered_bytes < MOST_REMEMBERED && atomic_compare_exchange_strong(&part->sums, &none, sums))
        remembered_bytes += unit->length / SLICE * sizeof *sums;
    else
        free(sums);
    return is_sound;
}

/* A row's `unread` lies outside its CRC, so it can be cleared without a lock. */
static void mark_read(const Setup *in, const File *file, const Unit *unit) {
    uint8_t key[KEY];
    Row row;
    memcpy(key, file->key, KEY);
    if (unit->length < file->size || unit->kind == PART)
        part_key(file, unit->kind == PART ? unit->pack : 0, unit->start / PART_SIZE, key);
    for (int tries = 2, is_replaced = 1; is_replaced && tries--;) { /* by a rebuild, meanwhile */
        struct stat status;
        Table index = open_index(in, O_RDWR);
        off_t at = find(index, key, &row);
        is_replaced = at >= 0 && pwrite(index.descriptor, "", 1, at + offsetof(Row, unread)) == 1 &&
                      !fstat(index.descriptor, &status) && !status.st_nlink;
        close_index(index);
    }
}

/* Read a range, given as in the source's file. If that fails, `into` may hold anything. */
int read_unit(const Setup *in, File *file, const Unit *unit, char *into, int64_t start, int64_t stop) {
    int pack = kept_file(unit->pack, NULL), is_sound = 0;
    if (pack < 0) pack = open_pack(in, file, unit->pack, unit->kind, NULL);
    if (pack >= 0) {
        is_sound = stop - start == unit->length
                       ? read_whole(pack, unit, into)
                       : read_some(in, file, unit, pack, into, start - unit->start, stop - unit->start);
        close_or_keep(unit->pack, pack);
    }
    if (!is_sound && pack >= 0) note(in, file, UNCHECKED | MISSED, start / PART_SIZE, -1);
    int is_used_up = is_sound && unit->is_unread && (stop == unit->start + unit->length ||
                                                     unit->kind == PACKED);
    if (is_used_up) mark_read(in, file, unit);
    if (!is_sound || is_used_up) {
        Unit next = is_sound ? *unit : (Unit){0};
        next.is_unread = 0, next.origin = stop < unit->start + unit->length ? next.origin : CACHED;
        remember(&file->parts[start / PART_SIZE], next);
    }
    return is_sound;
}

int descriptor_of(const char *bytes, int64_t size) {
    int memory = syscall(SYS_memfd_create, "ssdcache-copy", 1 /* MFD_CLOEXEC */);
    if (memory < 0) return -1;
    int copy = write(memory, bytes, size) == size ? reopen(memory, O_RDONLY | O_CLOEXEC) : -1;
    return close(memory), copy;
}

/* Return a read-only descriptor of a packed file's bytes. */
int copy_to_memory(const Setup *in, File *file, Origin *origin) {
    Unit unit;
    if (copied_bytes + file->size > MOST_COPIED || !find_unit(in, file, 0, 0, &unit)) return -1;
    if (unit.length != file->size || unit.kind == PART) return -1;
    char *bytes = malloc(file->size);
    int is_sound = bytes && read_unit(in, file, &unit, bytes, 0, file->size);
    int copy = is_sound ? descriptor_of(bytes, file->size) : -1;
    free(bytes);
    *origin = unit.origin;
    return copy;
}

/* A part may be mapped if its checksum matched after the node started, and after anyone but this
   job's filler last wrote to its file. */
static int64_t checks_count_from(const Setup *in, int64_t modified) {
    int is_ours = modified >= in->began && modified <= board[WRITING_UNTIL];
    return MOST(in->booted, is_ours ? in->began : modified + CLOCK_TICK);
}

/* Open a file's standalone copy, and set `is_checked` for those of some parts that can be mapped.
   At most `budget` bytes are checked now; the filler is asked to see to the rest. */
int open_checked(const Setup *in, File *file, int64_t first, int64_t last, int64_t budget) {
    Table index = open_index(in, O_RDONLY);
    Row row;
    struct stat status;
    find(index, file->key, &row);
    uint64_t pack = is_of(file, &row) && row.kind == STANDALONE ? row.pack : 0;
    int local = pack ? open_pack(in, file, pack, PART, &status) : -1;
    if (local < 0) return close_index(index), -1;
    note_use(in, file, pack);
    int64_t modified = NANOSECONDS(status.st_mtim), since = checks_count_from(in, modified);
    int is_new = file->local_pack != pack || (file->local_modified != modified && since > modified);
    for (int64_t number = 0; is_new && number < file->part_count; number++)
        file->parts[number].is_checked = 0;
    file->local_pack = pack;
    file->local_modified = modified;
    char *bytes = NULL;
    int64_t count = last - first, from = file->cursor, misses = 0, step = 0;
    for (; step < count && (misses < MOST_MISSES || (is_new && budget)); step++) {
        int64_t number = first + (from + step) % count, length = part_length(file, number);
        Part *part = &file->parts[number];
        if (number * PART_SIZE + length > status.st_size) part->is_checked = 0;
        if (number * PART_SIZE + length > status.st_size || part->is_checked) continue;
        uint8_t key[KEY];
        part_key(file, pack, number, key);
        find(index, key, &row);
        if (row.kind == PART && (int64_t)row.length == length && row.offset == number) {
            Unit unit = unit_of(in, &row, number * PART_SIZE);
            int is_sound = (int64_t)row.checked >= since && (int64_t)row.checked <= now();
            if (!is_sound) note(in, file, UNCHECKED, -1, -1);
            if (!is_sound && (budget -= length) >= 0 && (bytes = bytes ?: malloc(PART_SIZE)))
                is_sound = read_whole(local, &unit, bytes);
            part->is_checked = is_sound;
        }
        misses += !part->is_checked;
    }
    file->cursor = from + step;
    free(bytes);
    close_index(index);
    return local;
}
