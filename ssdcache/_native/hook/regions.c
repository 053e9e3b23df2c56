/* What the kernel says of a mapping: whether it is still there, and how much of it has been read. */
#include "mappings.h"

typedef struct {
    uintptr_t start, stop;
    uint64_t offset, inode;
    int is_read_only;
} Region;

static Region regions[2 * MOST_REGIONS];
static int region_count = -1;

void forget_regions(void) { region_count = -1; }

static void add_region(char *line) {
    Region *region = &regions[region_count++];
    region->start = strtoull(line, &line, 16), region->stop = strtoull(line + 1, &line, 16);
    region->is_read_only = !strncmp(line, " r--", 4);
    region->offset = strtoull(line + 5, &line, 16);
    region->inode = strtoull(strchr(line + 1, ' ') ?: "0", NULL, 10);
}

static void read_regions(void) {
    static char text[1 << 16];
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    ssize_t held = 0, got;
    region_count = 0;
    while (maps >= 0 && (got = read(maps, text + held, sizeof text - 1 - held)) > 0) {
        char *line = text, *end;
        text[held += got] = 0;
        for (; (end = strchr(line, '\n')) && region_count < 2 * MOST_REGIONS; line = end + 1)
            *end = 0, add_region(line);
        memmove(text, line, held -= line - text);
    }
    if (maps >= 0) close(maps);
}

/* A library without the hook may have unmapped it, and the addresses may be in use again. */
int is_intact(const Mapping *mapping, int is_to_move) {
    if (region_count < 0) read_regions();
    if (is_to_move && region_count > MOST_REGIONS) return 0;
    uintptr_t start = (uintptr_t)mapping->at, at = start;
    int low = 0;
    for (int high = region_count; low < high;) {
        int middle = (low + high) / 2;
        if (regions[middle].stop <= at) low = middle + 1;
        else high = middle;
    }
    for (; at < start + mapping->size; at = regions[low++].stop) {
        const Region *region = &regions[low];
        if (low == region_count || region->start > at || !region->is_read_only || !region->inode ||
            region->offset + (start - region->start) != (uint64_t)mapping->offset)
            return 0;
        if (is_to_move && region->inode != mapping->file->inode && region->inode != mapping->local_inode)
            return 0;
    }
    return 1;
}

/* Count the pages that were touched since the last look, in every `step`th of some parts. Each
   stands for those that are skipped. Return the bytes that came from the source. */
int64_t scan(const Setup *in, Mapping *mapping, int64_t from, int64_t count, int64_t step) {
    static uint64_t entries[PART_SIZE / 4096];
    int64_t page = getpagesize(), fetched = 0;
    File *file = mapping->file;
    int pagemap = file->holding == IN_MEMORY ? -1 : open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    for (int64_t done = 0; pagemap >= 0 && done < count; done += step) {
        int64_t place = (from + done) % mapping->count, number = mapping->first + place;
        int64_t start = MOST(number * PART_SIZE, mapping->offset);
        int64_t stop = LEAST((number + 1) * PART_SIZE, mapping->offset + mapping->size);
        int64_t pages = (stop - start + page - 1) / page, touched = 0;
        Stretch *stretch = &mapping->stretches[place];
        off_t at = ((uintptr_t)mapping->at + (start - mapping->offset)) / page * sizeof *entries;
        /* A reader that goes on in a moved part gets pages behind it mapped too, which it has had. */
        int64_t most = pages - stretch->pages_before ?: pages;
        if (stretch->pages == most || pread(pagemap, entries, pages * sizeof *entries, at) <= 0) continue;
        for (int64_t entry = 0; entry < pages; entry++) touched += entries[entry] >> 63;
        touched = LEAST(touched, most);
        int64_t more = LEAST(touched * page, stop - start) - stretch->pages * page;
        if (more <= 0) continue;
        stretch->pages = touched;
        int64_t size = more * LEAST(step, count - done);
        count_bytes(in, size, stretch->is_moved ? mapping->origin : UNCACHED, 0);
        /* One touch of a local file may map 2 MiB of it, which must not pay for guesses. */
        if (stretch->is_moved && !is_dry_run) {
            board[ALL_READ] -= size;
            board[MAPPED_READ] += size;
        }
        if (stretch->is_moved) continue;
        fetched += more;
        if (!mapping->is_given_back) note_fetched(in, file, start, more);
    }
    if (pagemap >= 0) close(pagemap);
    return fetched;
}
