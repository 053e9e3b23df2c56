/* A mounted file's version, as in _source/base.py. A file has changed when its stamp has. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "hash.h"

enum { BILLION = 1000000000, TICK_BITS = 18 };
#define CTIME_MASK ((1ULL << 40) - 1)

/* Of a `timespec` or a `statx_timestamp`. A time that does not fit is INT64_MIN. */
#define NANOSECONDS(time) \
    (llabs((time).tv_sec) >= INT64_MAX / BILLION ? INT64_MIN : (int64_t)(time).tv_sec * BILLION + (time).tv_nsec)

typedef struct {
    int64_t size, mtime, ctime;
} Stamp;

static inline Stamp stamp_of(const struct stat *status) {
    return (Stamp){status->st_size, NANOSECONDS(status->st_mtim), NANOSECONDS(status->st_ctim)};
}

static inline int is_same_stamp(Stamp one, Stamp other) {
    return one.size == other.size && one.mtime == other.mtime && one.ctime == other.ctime;
}

static inline uint64_t version_without_ctime(Stamp stamp) {
    char text[48];
    return xxh3(text, sprintf(text, "%lld %lld", (long long)stamp.size, (long long)stamp.mtime)) ?: 1;
}

static inline uint64_t mounted_version(Stamp stamp) {
    uint64_t ticks = (stamp.ctime ?: stamp.mtime) >> TICK_BITS & CTIME_MASK;
    return ((version_without_ctime(stamp) & ~CTIME_MASK) | ticks) ?: 1;
}

/* As `ctime_in(version, time) >= time`, but for the rounding to ticks. */
static inline int has_ctime_since(uint64_t version, int64_t time) {
    return ((version - (time >> TICK_BITS)) & CTIME_MASK) <= CTIME_MASK >> 4;
}
