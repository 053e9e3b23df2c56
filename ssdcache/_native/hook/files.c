/* The files that this process has open under a root, by descriptor. */
#include "hook.h"

enum { DESCRIPTORS = 1 << 20, RECENT = 1 << 12 };

pthread_mutex_t files_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
_Atomic int64_t copied_files, copied_bytes, remembered_bytes;
static File *_Atomic by_descriptor[DESCRIPTORS];
static File *recent[RECENT]; /* so that what was learned outlasts a descriptor */
static _Atomic int highest = -1;

int has_stamp(const File *file, const struct stat *status) {
    return is_same_stamp(file->stamp, stamp_of(status));
}

File *new_file(const char *path, int64_t size, uint64_t version) {
    int64_t count = (size + PART_SIZE - 1) / PART_SIZE;
    File *file = calloc(1, sizeof(File) + count * sizeof(Part) + strlen(path) + 1);
    if (!file) return NULL;
    file->users = 1;
    file->size = size, file->version = version, file->part_count = count;
    file->path = strcpy((char *)&file->parts[count], path);
    key_of(path, strlen(path), file->key);
    return file;
}

File *source_file(const char *path, const struct stat *status) {
    File **slot = &recent[xxh3(path, strlen(path)) % RECENT], *file, *old = NULL;
    if (!take(&files_lock)) return NULL;
    if ((file = *slot) && file->inode == status->st_ino && file->device == status->st_dev &&
        has_stamp(file, status) && !strcmp(file->path, path))
        file->users++;
    else
        file = NULL;
    pthread_mutex_unlock(&files_lock);
    if (file || !(file = new_file(path, status->st_size, version_of(status)))) return file;
    file->device = status->st_dev, file->inode = status->st_ino;
    file->stamp = stamp_of(status);
    if (take(&files_lock)) {
        old = *slot, *slot = file, file->users++;
        pthread_mutex_unlock(&files_lock);
    }
    let_go(old);
    return file;
}

void let_go(File *file) {
    if (!file || --file->users) return;
    for (int64_t number = 0; number < file->part_count; number++) {
        uint64_t *sums = file->parts[number].sums;
        if (sums) remembered_bytes -= sums[0] / SLICE * sizeof *sums;
        free(sums);
    }
    if (file->holding == IN_MEMORY) copied_bytes -= file->size;
    copied_files -= file->holding != SOURCE;
    free(file);
}

int is_tracked(int descriptor) {
    return (unsigned)descriptor < DESCRIPTORS &&
           atomic_load_explicit(&by_descriptor[descriptor], memory_order_relaxed);
}

int is_a_copy(int descriptor) {
    if (!copied_files || !is_tracked(descriptor) || !take(&files_lock)) return 0;
    File *file = by_descriptor[descriptor];
    int is_one = file && file->holding != SOURCE;
    pthread_mutex_unlock(&files_lock);
    return is_one;
}

void track(int descriptor, File *file) {
    if (!(file ? (unsigned)descriptor < DESCRIPTORS : is_tracked(descriptor))) return;
    if (getpid() != own_pid || !take(&files_lock)) return;
    File *old = atomic_exchange(&by_descriptor[descriptor], file);
    if (file) file->users++;
    if (file) highest = MOST(highest, descriptor);
    pthread_mutex_unlock(&files_lock);
    let_go(old);
}

int highest_tracked(void) { return highest; }

/* Return a descriptor's file, to be let go, and say whether it still has that version. */
File *tracked(int descriptor, int *is_same) {
    if (!is_tracked(descriptor) || !setup || !take(&files_lock)) return NULL;
    File *file = by_descriptor[descriptor];
    if (file) file->users++;
    pthread_mutex_unlock(&files_lock);
    struct stat status;
    int before = errno, has_failed = file && fstat(descriptor, &status);
    errno = before;
    if (file && (has_failed || status.st_ino != file->inode || status.st_dev != file->device)) {
        if (!has_failed) track(descriptor, NULL);
        let_go(file);
        return NULL;
    }
    if (file && is_same) *is_same = file->holding != SOURCE || has_stamp(file, &status);
    return file;
}

/* What was learned of a file, and told of it, holds for one cache and one job. */
void forget_files(void) {
    for (int slot = 0; slot < RECENT && take(&files_lock); slot++) {
        File *file = recent[slot];
        recent[slot] = NULL;
        pthread_mutex_unlock(&files_lock);
        let_go(file);
    }
}
