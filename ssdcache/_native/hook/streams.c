/* stdio reads a descriptor where no hook can see it. So a stream's buffer is filled here first, as
   glibc would fill it. Whatever else reads the stream gets its bytes from the source. */
#include "hook.h"

/* A stream's flags, which are part of glibc's binary interface. */
enum { NO_READS = 0x4, NO_WRITES = 0x8, AT_END = 0x10, FAILED = 0x20, IN_BACKUP = 0x100 };
enum { SMALLEST_BLOCK = 128 };

static size_t held(const FILE *stream) { return stream->_IO_read_end - stream->_IO_read_ptr; }
static size_t room(const FILE *stream) { return stream->_IO_buf_end - stream->_IO_buf_base; }

/* Lock a stream that only reads bytes from a file of ours, and see that it has a buffer. */
static int take_stream(FILE *stream) {
    if (!is_tracked(stream->_fileno)) return 0;
    int before = errno;
    flockfile(stream);
    int is_plain = (stream->_flags & (NO_READS | NO_WRITES | AT_END | FAILED | IN_BACKUP)) == NO_WRITES &&
                   !stream->_IO_save_base && !stream->_markers && stream->_mode <= 0;
    if (is_plain && !stream->_IO_buf_base) setvbuf(stream, NULL, _IOFBF, 0);
    errno = before;
    if (is_plain && room(stream)) return 1;
    funlockfile(stream);
    return 0;
}

static size_t read_onward(FILE *stream, char *into, size_t size) {
    int before = errno;
    ssize_t got = our_read(stream->_fileno, into, size);
    errno = before; /* glibc will meet the error itself */
    if (got > 0 && stream->_offset >= 0) stream->_offset += got;
    return MOST(got, 0);
}

/* Move what is unread to the start of the buffer. */
static void rewind_buffer(FILE *stream, size_t kept) {
    char *start = stream->_IO_buf_base;
    if (kept) memmove(start, stream->_IO_read_ptr, kept);
    stream->_IO_read_base = stream->_IO_read_ptr = start, stream->_IO_read_end = start + kept;
    stream->_IO_write_base = stream->_IO_write_ptr = stream->_IO_write_end = start;
}

static size_t fill(FILE *stream) {
    rewind_buffer(stream, held(stream));
    size_t got = read_onward(stream, stream->_IO_read_end, room(stream) - held(stream));
    stream->_IO_read_end += got;
    return got;
}

static size_t our_fread(void *into, size_t size, size_t count, FILE *stream) {
    size_t total = size * count, done = 0;
    if (total <= held(stream) || !take_stream(stream)) return fread(into, size, count, stream);
    for (size_t got = 1; got && done < total;) {
        size_t rest = total - done, block = room(stream) < SMALLEST_BLOCK ? 1 : room(stream);
        if (held(stream)) {
            done += got = fread((char *)into + done, 1, LEAST(held(stream), rest), stream);
        } else if (rest < room(stream)) {
            got = fill(stream);
        } else {
            rewind_buffer(stream, 0);
            done += got = read_onward(stream, (char *)into + done, rest - rest % block);
        }
    }
    done += fread((char *)into + done, 1, total - done, stream);
    funlockfile(stream);
    return done / size;
}

static size_t our_fread_chk(void *into, size_t limit, size_t size, size_t count, FILE *stream) {
    if (size && count > limit / size) abort();
    return our_fread(into, size, count, stream);
}

/* Have the buffer reach as far as a byte, or as far as some size. */
static FILE *filled(FILE *stream, int end, size_t size) {
    if (held(stream) >= size || !take_stream(stream)) return stream;
    if (!held(stream) || (held(stream) < room(stream) && !memchr(stream->_IO_read_ptr, end, held(stream))))
        fill(stream);
    funlockfile(stream);
    return stream;
}

static int our_getc(FILE *stream) { return getc(filled(stream, 0, 1)); }
static int our_uflow(FILE *stream) { return __uflow(filled(stream, 0, 1)); }

static char *our_fgets(char *into, int size, FILE *stream) {
    return fgets(into, size, filled(stream, '\n', MOST(size, 1) - 1));
}

static ssize_t our_getdelim(char **line, size_t *size, int end, FILE *stream) {
    return getdelim(line, size, end, filled(stream, end, SIZE_MAX));
}

static ssize_t our_getline(char **line, size_t *size, FILE *stream) {
    return our_getdelim(line, size, '\n', stream);
}

static int is_in_buffer(const FILE *stream, off_t target) {
    off_t end = stream->_offset;
    return end >= 0 && stream->_IO_read_base && target < end &&
           target >= end - (stream->_IO_read_end - stream->_IO_buf_base);
}

/* glibc reads from the start of the block that it seeks into, but nothing if it seeks to one. */
static int our_fseek(FILE *stream, off_t offset, int whence) {
    struct stat status;
    if (!take_stream(stream)) return fseeko(stream, offset, whence);
    off_t size = fstat(stream->_fileno, &status) ? -1 : status.st_size, target = -1;
    off_t from = whence == SEEK_SET ? 0 : whence == SEEK_END ? size : whence == SEEK_CUR ? ftello(stream) : -1;
    if (from < 0 || __builtin_add_overflow(from, offset, &target) || target < 0 || target > size ||
        is_in_buffer(stream, target) || room(stream) & (room(stream) - 1)) {
        funlockfile(stream);
        return fseeko(stream, offset, whence);
    }
    size_t within = target % room(stream);
    int was_empty = stream->_IO_read_base == stream->_IO_read_end;
    rewind_buffer(stream, 0);
    int has_failed = fseeko(stream, target - within, SEEK_SET);
    if (!has_failed && within && !was_empty && fill(stream) >= within) {
        stream->_IO_read_ptr += within;
    } else if (!has_failed && within) {
        rewind_buffer(stream, 0);
        has_failed = -((stream->_offset = lseek(stream->_fileno, target, SEEK_SET)) < 0);
    }
    funlockfile(stream);
    return has_failed;
}

const Hook stream_hooks[] = {
    {"fread", our_fread},       {"fread_unlocked", our_fread}, {"__fread_chk", our_fread_chk},
    {"getc", our_getc},         {"fgetc", our_getc},           {"_IO_getc", our_getc},
    {"__uflow", our_uflow},     {"fgets", our_fgets},          {"getline", our_getline},
    {"getdelim", our_getdelim}, {"__getdelim", our_getdelim},  {"fseek", our_fseek},
    {"fseeko", our_fseek},      {"fseeko64", our_fseek},       {0}};
