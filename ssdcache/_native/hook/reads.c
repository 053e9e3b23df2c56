/* Reading a source's descriptor: from the cache as far as that has its version. */
#include "hook.h"

#include <sys/sendfile.h>
#include <sys/uio.h>

#define AWAIT_FOR (2000 * MS)
#define LONGEST_READ 0x7ffff000 /* as in Linux */

/* Return the file if the cache may answer for this descriptor now. Else give it in `other`. */
static File *servable(const Setup *in, int descriptor, File **other) {
    int is_same;
    File *file = up_to_date(in, descriptor, &is_same);
    *other = NULL;
    if (!file || !in || file->holding != SOURCE) return *other = file, NULL;
    int is_mapped = is_inode_marked(WRITABLY_MAPPED, file->device, file->inode);
    if (is_same && !is_mapped && !is_changed_elsewhere(file)) return file;
    name_unserved(in, file, is_mapped ? MAPPED_TO_WRITE : is_same ? WAS_WRITTEN : CHANGED);
    return *other = file, NULL;
}

/* Count a call that was left to the descriptor. A copy in memory was counted when it was made. */
static ssize_t passed(const Setup *in, File *file, ssize_t size) {
    if (in && file && size > 0 && file->holding != IN_MEMORY)
        count_bytes(in, size, file->holding == SOURCE ? UNCACHED : CACHED, 0);
    let_go(file);
    return size;
}

static ssize_t from_the_source(const Setup *in, int descriptor, char *into, int64_t start, int64_t stop) {
    int64_t began = now();
    ssize_t got = pread(descriptor, into, stop - start, start);
    int64_t taken = now() - began;
    if (got > 0) count_bytes(in, got, UNCACHED, taken), note_pace(SOURCE_PACE, got, taken);
    return got;
}

static ssize_t serve(const Setup *in, File *file, int descriptor, char *into, size_t size, off_t at) {
    int before = errno;
    int64_t position = at, stop = at + LEAST((int64_t)LEAST(size, LONGEST_READ), file->size - at);
    for (int64_t way = follow_read(file, at, stop), awaited = -1; position < stop;) {
        Unit unit;
        int is_there = find_unit(in, file, position, is_in_sample() * AWAIT_FOR, &unit);
        int64_t end = is_there ? unit.start + unit.length : (position / PART_SIZE + 1) * PART_SIZE;
        char *bytes = into + (position - at);
        end = LEAST(end, stop);
        if (is_there && read_unit(in, file, &unit, bytes, position, end)) {
            count_bytes(in, end - position, unit.origin, 0);
            position = end;
            continue;
        }
        note(in, file, MISSED, -1, descriptor);
        if (awaited != position && await_part(in, file, awaited = position, stop, way)) continue;
        ssize_t got = relay(in, file, bytes, position, end) ? end - position
                                                            : from_the_source(in, descriptor, bytes, position, end);
        if (got < 0 && position == at) return -1;
        if (got <= 0) break;
        note_fetched(in, file, position, got);
        position += got;
    }
    errno = before;
    return position - at;
}

static ssize_t serve_all(const Setup *in, File *file, int descriptor, const struct iovec *pieces,
                         int count, off_t at, size_t size) {
    size_t done = 0;
    for (int number = 0; number < count && done < size; number++) {
        size_t wanted = LEAST(pieces[number].iov_len, size - done);
        ssize_t got = serve(in, file, descriptor, pieces[number].iov_base, wanted, at + done);
        if (got < 0) return done ? (ssize_t)done : -1;
        done += got;
        if ((size_t)got < wanted) break;
    }
    return done;
}

/* The position moves in one step, as the kernel moves it, since others may share it. */
static ssize_t serve_onward(const Setup *in, File *file, int descriptor, const struct iovec *pieces,
                            int count, size_t size) {
    off_t at = lseek(descriptor, 0, SEEK_CUR);
    if (at < 0 || at >= file->size) return readv(descriptor, pieces, count);
    size = LEAST((int64_t)size, file->size - at);
    if ((at = lseek(descriptor, size, SEEK_CUR)) < 0) return -1;
    ssize_t got = serve_all(in, file, descriptor, pieces, count, at - size, size);
    int error = errno;
    if (got < (ssize_t)size) lseek(descriptor, MOST(got, 0) - (ssize_t)size, SEEK_CUR);
    errno = error;
    return got;
}

/* An offset of -1 stands for the descriptor's position. */
static ssize_t read_tracked(int descriptor, const struct iovec *pieces, int count, off_t at) {
    const Setup *in = setup;
    File *other, *file = servable(in, descriptor, &other);
    size_t size = 0;
    for (int number = 0; number < LEAST(count, IOV_MAX); number++)
        size = LEAST(size + LEAST(pieces[number].iov_len, LONGEST_READ), LONGEST_READ);
    if (!file || !size || count > IOV_MAX || at >= file->size) {
        int is_held = at < 0 && other && other->holding != SOURCE && take(&position_lock);
        ssize_t got = at < 0 ? readv(descriptor, pieces, count) : preadv(descriptor, pieces, count, at);
        if (is_held) pthread_mutex_unlock(&position_lock);
        return passed(in, file ?: other, got);
    }
    ssize_t got = at < 0 ? serve_onward(in, file, descriptor, pieces, count, size)
                         : serve_all(in, file, descriptor, pieces, count, at, size);
    let_go(file);
    return got;
}

ssize_t our_read(int descriptor, void *into, size_t size) {
    if (!is_tracked(descriptor)) return read(descriptor, into, size);
    return read_tracked(descriptor, &(struct iovec){into, size}, 1, -1);
}

static off_t our_lseek(int descriptor, off_t offset, int whence) {
    if (!is_a_copy(descriptor)) return lseek(descriptor, offset, whence);
    if (whence != SEEK_SET && whence != SEEK_CUR) let_go(up_to_date(setup, descriptor, NULL));
    int is_held = take(&position_lock);
    off_t position = lseek(descriptor, offset, whence);
    if (is_held) pthread_mutex_unlock(&position_lock);
    return position;
}

static ssize_t our_pread(int descriptor, void *into, size_t size, off_t at) {
    if (!is_tracked(descriptor) || at < 0) return pread(descriptor, into, size, at);
    return read_tracked(descriptor, &(struct iovec){into, size}, 1, at);
}

static ssize_t our_readv(int descriptor, const struct iovec *pieces, int count) {
    if (!is_tracked(descriptor)) return readv(descriptor, pieces, count);
    return read_tracked(descriptor, pieces, count, -1);
}

static ssize_t our_preadv(int descriptor, const struct iovec *pieces, int count, off_t at) {
    if (!is_tracked(descriptor) || at < 0) return preadv(descriptor, pieces, count, at);
    return read_tracked(descriptor, pieces, count, at);
}

static ssize_t our_preadv2(int descriptor, const struct iovec *pieces, int count, off_t at, int how) {
    if (!is_tracked(descriptor) || at < -1 || how) return preadv2(descriptor, pieces, count, at, how);
    return read_tracked(descriptor, pieces, count, at);
}

static ssize_t our_read_chk(int descriptor, void *into, size_t size, size_t room) {
    if (size > room) abort();
    return our_read(descriptor, into, size);
}

static ssize_t our_pread_chk(int descriptor, void *into, size_t size, off_t at, size_t room) {
    if (size > room) abort();
    return our_pread(descriptor, into, size, at);
}

/* Only a regular file is sure to take all that it is given, as in a copy by shutil. */
static ssize_t our_sendfile(int to, int from, off_t *at, size_t size) {
    struct stat status;
    if (!is_tracked(from)) return sendfile(to, from, at, size);
    int is_to_a_file = at && *at >= 0 && !fstat(to, &status) && S_ISREG(status.st_mode);
    char *bytes = is_to_a_file ? malloc(size = LEAST(size, PART_SIZE)) : NULL;
    if (!bytes) return passed(setup, tracked(from, NULL), sendfile(to, from, at, size));
    ssize_t got = our_pread(from, bytes, size, *at);
    if (got > 0 && (got = write(to, bytes, got)) > 0) *at += got;
    free(bytes);
    return got;
}

/* The kernel would fetch from the source what the cache is going to serve. */
static int is_cached(int descriptor, off_t at) {
    const Setup *in = setup;
    Unit unit;
    int before = errno;
    File *other, *file = servable(in, descriptor, &other);
    int is_there = file && at >= 0 && at < file->size && find_unit(in, file, at, 0, &unit);
    if (file && !is_there) note(in, file, MISSED, -1, descriptor);
    let_go(file), let_go(other);
    errno = before;
    return is_there;
}

static int our_fadvise(int descriptor, off_t at, off_t size, int advice) {
    if (advice == POSIX_FADV_WILLNEED && size >= 0 && is_cached(descriptor, at)) return 0;
    return posix_fadvise(descriptor, at, size, advice);
}

static ssize_t our_readahead(int descriptor, off_t at, size_t size) {
    return is_cached(descriptor, at) ? 0 : readahead(descriptor, at, size);
}

const Hook read_hooks[] = {
    {"read", our_read},             {"__read_chk", our_read_chk},     {"pread", our_pread},
    {"pread64", our_pread},         {"__pread_chk", our_pread_chk},   {"__pread64_chk", our_pread_chk},
    {"readv", our_readv},           {"preadv", our_preadv},           {"preadv64", our_preadv},
    {"preadv2", our_preadv2},       {"preadv64v2", our_preadv2},      {"sendfile", our_sendfile},
    {"sendfile64", our_sendfile},   {"posix_fadvise", our_fadvise},   {"posix_fadvise64", our_fadvise},
    {"readahead", our_readahead},   {"lseek", our_lseek},             {"lseek64", our_lseek},
    {0}};
