/* XXH3. These are the xxhash package's own functions, found when the module is loaded. */
#include <stddef.h>
#include <stdint.h>

extern uint64_t (*xxh3)(const void *bytes, size_t size);

typedef struct {
    uint64_t low, high;
} Hash128;
extern Hash128 (*xxh3_128)(const void *bytes, size_t size);
