#include "hash.h"

/* On x86, the widest vectors that the CPU has are chosen when the module is loaded. A build that
   may assume AVX2 needs no such choice, nor does one for ARM, which always has NEON. */
#if defined(__x86_64__) && !defined(__AVX2__)
#include "xxhash/xxh_x86dispatch.c"
#define XXH3(width) XXH3_##width##bits_dispatch
#else
#define XXH_INLINE_ALL
#include "xxhash/xxhash.h"
#define XXH3(width) XXH3_##width##bits
#endif

uint64_t xxh3(const void *bytes, size_t size) { return XXH3(64)(bytes, size); }

Hash128 xxh3_128(const void *bytes, size_t size) {
    XXH128_hash_t hash = XXH3(128)(bytes, size);
    return (Hash128){hash.low64, hash.high64};
}
