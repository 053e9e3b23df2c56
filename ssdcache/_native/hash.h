/* XXH3 of 64 bits. It is the xxhash package's own function, found when the module is loaded. */
#include <stddef.h>
#include <stdint.h>

extern uint64_t (*xxh3)(const void *bytes, size_t size);
