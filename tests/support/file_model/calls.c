/* A library that uses files as any other does: each `via_NAME` calls libc's NAME. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define VIA(name, parameters, ...) \
    long via_##name parameters { return (long)name(__VA_ARGS__); }

VIA(open, (char *path, int flags), path, flags, 0644)
VIA(openat, (int folder, char *path, int flags), folder, path, flags, 0644)
VIA(close, (int file), file)
VIA(dup, (int file), file)
VIA(dup2, (int file, int other), file, other)
VIA(read, (int file, char *into, long size), file, into, size)
VIA(pread, (int file, char *into, long size, long at), file, into, size, at)
VIA(readv, (int file, char *one, long size, char *other, long rest), file,
    (struct iovec[]){{one, size}, {other, rest}}, 2)
VIA(lseek, (int file, long by, int whence), file, by, whence)
VIA(write, (int file, char *bytes, long size), file, bytes, size)
VIA(pwrite, (int file, char *bytes, long size, long at), file, bytes, size, at)
VIA(ftruncate, (int file, long size), file, size)
VIA(truncate, (char *path, long size), path, size)
VIA(rename, (char *path, char *other), path, other)
VIA(unlink, (char *path), path)
VIA(flock, (int file, int how), file, how)
VIA(fcntl, (int file, int type), file, F_SETLK, &(struct flock){.l_type = type})
VIA(mmap, (int file, long size, int flags, int rights, long at), NULL, size, rights, flags, file, at)
VIA(munmap, (char *address, long size), address, size)

VIA(fopen, (char *path, char *mode), path, mode)
VIA(fclose, (FILE *stream), stream)
VIA(fileno, (FILE *stream), stream)
VIA(fflush, (FILE *stream), stream)
VIA(ftello, (FILE *stream), stream)
VIA(fseeko, (FILE *stream, long by, int whence), stream, by, whence)
VIA(fwrite, (FILE *stream, char *bytes, long size), bytes, 1, size, stream)

long via_fread(FILE *stream, char *into, long size) {
    clearerr(stream); /* the file may have grown since it ended */
    return fread(into, 1, size, stream);
}

static long copy_out(struct stat *found, long *into) {
    *into++ = found->st_size, *into++ = found->st_mode, *into++ = found->st_nlink;
    *into++ = found->st_mtime, *into++ = found->st_dev, *into++ = found->st_ino;
    return 0;
}

long via_fstat(int file, long *into) {
    struct stat found;
    return fstat(file, &found) ? -1 : copy_out(&found, into);
}

long via_stat(char *path, long *into) {
    struct stat found;
    return stat(path, &found) ? -1 : copy_out(&found, into);
}
