/* A row of the index, as docs/format.md has it. */
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Rows are little-endian"
#endif

enum { KEY = 16 };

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
