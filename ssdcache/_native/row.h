/* A row of the index, as `_store/entry.py` has it. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "hash.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Rows are little-endian"
#endif

enum { KEY = 16, BUCKET = 4096 };
enum { ABSENT, PACKED, OVERFLOWED, STANDALONE, PART };

typedef struct {
    uint8_t key[KEY];
    uint64_t pack, length, checksum, version, checked;
    uint32_t offset, claimant, claimed;
    uint8_t kind, used, spare[2];
    uint32_t crc;
    uint8_t unread, end[3];
} Row;
_Static_assert(sizeof(Row) == 80 && offsetof(Row, crc) == 72, "as in entry.py");

/* A row that was looked for. Unless it is sound, all but its key is zero. */
typedef struct {
    Row row;
    long long slot;
    int is_sound;
} Item;
_Static_assert(sizeof(Item) == 96, "as FOUND in entry.py");

typedef struct {
    int descriptor;
    long long buckets, base; /* a slot is an offset plus `base` */
} Table;

/* Set an item's slot to where its key's row is or could go, or to -1. Take the row if it is sound. */
void find_item(const Table *, Item *);

/* The CRC-32 of zlib, whose headers a compiler does not come with. */
uint32_t crc32_of(const void *bytes, size_t size);

/* A mounted file's key is that of its path. */
static inline void key_of(const void *bytes, size_t size, uint8_t key[KEY]) {
    Hash128 hash = xxh3_128(bytes, size);
    uint64_t halves[] = {__builtin_bswap64(hash.high), __builtin_bswap64(hash.low)};
    memcpy(key, halves, KEY);
}

/* As `Freshness.holds` in _run/state.py, for a file whose version no listing has given. */
static inline int is_fresh(const Row *row, uint64_t since, uint64_t until) {
    return since <= row->checked && row->checked <= until;
}
