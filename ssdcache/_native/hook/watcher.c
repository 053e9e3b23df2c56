/* The thread that looks after a process's mappings, and how a write reaches them all.

   A writer marks the inode and starts a new generation. Each watcher holds a lock on the byte of
   the generation that it has dealt with, so the writer waits until no earlier byte is locked. A
   process that ends lets go of its lock. Writes from outside the job are found by `stat`. */
#include "mappings.h"

#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define TICK (50 * MS)
#define WORK_IN_A_TICK (MS / 2)
#define WORK_WHILE_FILLING (3 * MS)
#define WAIT_FOR_WATCHERS (2000 * MS)
enum { SCANNED_AT_ONCE = 32, TICKS_TO_A_LOOK = 4, LOOKS_AFTER_A_CHILD = 64, LOOKS_FOR_PARTS = 20 };

static pthread_mutex_t watcher_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static int is_running, lock_file = -1;
static ino_t lock_inode;
static const char *lock_path;

void reset_watcher(void) {
    watcher_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    is_running = 0;
}

static int has_lock_file(void) {
    struct stat status;
    return lock_file >= 0 && !fstat(lock_file, &status) && status.st_ino == lock_inode;
}

static void close_lock_file(void) {
    if (has_lock_file()) close(lock_file);
    lock_file = -1;
}

/* The file stays open, since closing it would drop our lock. It needs `watcher_lock`. */
static int open_lock_file(const Setup *in) {
    struct stat status;
    if (has_lock_file() && !strcmp(lock_path, in->watchers)) return lock_file;
    close_lock_file();
    lock_file = open(lock_path = in->watchers, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    lock_inode = lock_file >= 0 && !fstat(lock_file, &status) ? status.st_ino : 0;
    return lock_file;
}

static int acknowledge(const Setup *in, uint32_t dealt_with) {
    struct flock new = {F_RDLCK, SEEK_SET, 1 + (off_t)dealt_with, 1};
    struct flock old = {F_UNLCK, SEEK_SET, 0, 1 + (off_t)dealt_with};
    int file = open_lock_file(in);
    return !fcntl(file, F_SETLK, &new) && !fcntl(file, F_SETLK, &old);
}

void recall_mappings(_Atomic uint32_t *generation, int file) {
    uint32_t ours = ++*generation;
    syscall(SYS_futex, generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    for (int64_t deadline = now() + WAIT_FOR_WATCHERS; now() < deadline; usleep(200)) {
        struct flock earlier = {F_WRLCK, SEEK_SET, 0, 1 + (off_t)ours};
        if (fcntl(file, F_GETLK, &earlier) || earlier.l_type == F_UNLCK) return;
    }
}

void announce_write(const Setup *in, dev_t device, ino_t inode) {
    if (!is_inode_marked(MOVED, device, inode) || !take(&watcher_lock)) return;
    int file = open_lock_file(in);
    pthread_mutex_unlock(&watcher_lock);
    recall_mappings(generation, file);
}

/* Ask the source about the next few files that are mapped from the cache. */
void look_for_writes(int most) {
    static unsigned turn;
    const Setup *in = setup;
    int before = errno;
    for (int left = LEAST(most, mapping_count); in && !in->is_immutable && left > 0; left--) {
        if (!take(&mappings_lock)) break;
        Mapping *mapping = mapping_count ? mappings[turn++ % mapping_count] : NULL;
        File *file = mapping && mapping->anchor && mapping->moved ? mapping->file : NULL;
        if (file) file->users++;
        pthread_mutex_unlock(&mappings_lock);
        struct stat status;
        if (file && !stat(file->path, &status) && status.st_ino == file->inode && !has_stamp(file, &status)) {
            mark_inode(WRITTEN, file->device, file->inode);
            move_back_written();
            announce_write(in, file->device, file->inode);
        }
        let_go(file);
    }
    errno = before;
}

static void look_after(const Setup *in, Mapping *mapping, int has_news) {
    int64_t count = LEAST(mapping->count, SCANNED_AT_ONCE);
    if (scan(in, mapping, mapping->scanned, count, 1)) board[BUSY_AT] = now();
    mapping->scanned += count;
    if (!has_news || !mapping->is_movable || mapping->moved == mapping->count) return;
    int local = open_checked(in, mapping->file, mapping->first, mapping->first + mapping->count, 0);
    if (local >= 0 && may_move(mapping->file)) move(in, mapping, local, 0);
    if (local >= 0) close(local);
}

static void tick(const Setup *in, uint64_t number) {
    static int64_t filled, unvisited;
    static unsigned turn;
    if (!take(&mappings_lock)) return;
    forget_regions();
    if (filled != board[FILLED]) filled = board[FILLED], unvisited = mapping_count;
    int64_t deadline = now() + (unvisited > 0 ? WORK_WHILE_FILLING : WORK_IN_A_TICK);
    for (int left = mapping_count, least = 64 * (unvisited > 0); left > 0; left--) {
        look_after(in, mappings[turn++ % mapping_count], unvisited-- > 0 || !(number % LOOKS_FOR_PARTS));
        if (--least <= 0 && now() > deadline) break;
    }
    pthread_mutex_unlock(&mappings_lock);
}

static void *watch(void *start) {
    uint32_t dealt_with = (uintptr_t)start;
    for (uint64_t number = 1;; number++) {
        struct timespec pause = {0, TICK};
        syscall(SYS_futex, generation, FUTEX_WAIT, dealt_with, &pause, NULL, 0);
        const Setup *in = setup;
        uint32_t latest = *generation;
        if (in && latest != dealt_with) move_back_written();
        take(&watcher_lock);
        in = is_dry_run ? NULL : setup;
        if (in && latest != dealt_with) acknowledge(in, latest);
        if (!in) close_lock_file();
        is_running = in != NULL;
        pthread_mutex_unlock(&watcher_lock);
        if (!in) return NULL;
        dealt_with = latest;
        if (mapping_count) tick(in, number);
        if (!(number % TICKS_TO_A_LOOK)) look_for_writes(1);
    }
}

int start_watching(const Setup *in) {
    if (is_dry_run) return 1; /* where old bytes cost at most a needless fetch */
    if (!take(&watcher_lock)) return 0;
    uint32_t latest = *generation;
    int is_locked = (is_running && !strcmp(lock_path, in->watchers)) || acknowledge(in, latest);
    if (is_locked && !is_running) {
        pthread_t thread;
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        is_running = !pthread_create(&thread, NULL, watch, (void *)(uintptr_t)latest);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (is_running) pthread_detach(thread);
    }
    int is_watching = is_locked && is_running;
    pthread_mutex_unlock(&watcher_lock);
    return is_watching;
}

/* A program that the script has run may have written to a mapped file. */
static pid_t our_waitpid(pid_t pid, int *status, int options) {
    pid_t ended = waitpid(pid, status, options);
    if (ended > 0) look_for_writes(LOOKS_AFTER_A_CHILD);
    return ended;
}

static int our_system(const char *command) {
    int status = system(command);
    look_for_writes(LOOKS_AFTER_A_CHILD);
    return status;
}

const Hook wait_hooks[] = {{"waitpid", our_waitpid}, {"system", our_system}, {0}};
