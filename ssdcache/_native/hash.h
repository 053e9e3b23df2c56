/* XXH3 with seed 0, which gives the values of the xxhash package. */
#pragma once
#include <stddef.h>
#include <stdint.h>

uint64_t xxh3(const void *bytes, size_t size);

typedef struct {
    uint64_t low, high;
} Hash128;
Hash128 xxh3_128(const void *bytes, size_t size);
