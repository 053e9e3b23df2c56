/* Counting what is read, and telling the filler of it: as _enable/board.py and notes.py do. */
#include "hook.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { PACKS = 1 << 10, MOST_STARTS = 4, ALWAYS_NAMED = 64, BACKLOG = 4096, MOST_SENDS = 3 };
#define START_AGAIN_AFTER (2000 * MS)
#define A_WAIT (MS / 20) /* anything shorter came from the page cache */
#define RELEASED_WITHIN 3000 /* ms */

Word *board;
_Atomic int64_t read_here;
static _Atomic int listener = -1;
static _Atomic uint64_t used_packs[PACKS];

static int has_run(const Setup *in) { return in->run && !in->run[RUN_CLOSED]; }

static void charge(const Setup *in, int in_run, int64_t missed, Origin origin) {
    int64_t unpaid = MOST(0, board[FROM_PEERS] - board[CHARGED_TO_PEERS]);
    int64_t from_peers = origin == CACHED ? LEAST(missed, unpaid) : origin == RELAYED ? missed : 0;
    board[CHARGED] += missed;
    if (in_run) *in->counts[BYTES_FETCHED] += missed - from_peers;
    if (!from_peers) return;
    board[CHARGED_TO_PEERS] += from_peers;
    *(in_run ? in->counts[MISSED_FROM_PEERS] : &board[PEER_BYTES]) += from_peers;
    if (in_run) *in->counts[BYTES_FROM_PEERS] += from_peers;
}

void count_bytes(const Setup *in, int64_t size, Origin origin, int64_t waited) {
    int in_run = has_run(in);
    read_here += size;
    if (is_dry_run) return;
    board[ALL_READ] += size;
    if (origin == UNCACHED) board[ALL_MISSED] += size;
    *(in_run ? in->counts[BYTES_READ] : &board[READ_BYTES]) += size;
    /* What the filler has fetched was missed too, though a reader finds it on the SSD. */
    int64_t missed = origin == CACHED ? LEAST(size, MOST(0, board[FETCHED] - board[CHARGED])) : size;
    if (missed) *(in_run ? in->counts[BYTES_MISSED] : &board[SOURCE_BYTES]) += missed;
    if (in_run && origin == PREFETCHED_FROM_A_PEER) *in->counts[MISSED_FROM_PEERS] += missed;
    if (missed && origin != PREFETCHED && origin != PREFETCHED_FROM_A_PEER) charge(in, in_run, missed, origin);
    if (waited < A_WAIT) return;
    int64_t time = now(), since_the_last = time - atomic_exchange(&board[BUSY_AT], time);
    waited = MOST(0, LEAST(waited, since_the_last)); /* waits that overlap count once */
    *(in_run ? in->counts[SOURCE_WAIT] : &board[WAITED]) += waited;
}

void uncount_bytes(const Setup *in, int64_t size) {
    read_here -= size;
    board[ALL_READ] -= size;
    *(has_run(in) ? in->counts[BYTES_READ] : &board[READ_BYTES]) -= size;
}

void count_file(const Setup *in, int is_miss) {
    if (has_run(in) && !is_dry_run) *in->counts[is_miss ? MISSES : HITS] += 1;
}

/* From these the helper guesses what else the samples will open. */
void report_miss(const Setup *in, const File *file) {
    if (!has_run(in) || is_dry_run || is_path_marked(file->path)) return;
    Word *count = in->run + MISSES_AT / sizeof(Word), *slot = count + 1;
    union { Miss miss; int64_t words[sizeof(Miss) / sizeof(Word)]; } new = {{file->size}};
    if (strlen(file->path) >= sizeof new.miss.path) return;
    strcpy(new.miss.path, file->path);
    slot += *count % MISS_SLOTS * (sizeof new / sizeof(Word));
    for (size_t at = 0; at < sizeof new / sizeof(Word); at++)
        atomic_store_explicit(&slot[at], new.words[at], memory_order_relaxed);
    *count += 1;
}

int take_listener(void) { return atomic_exchange(&listener, -1); }

int has_listener(void) { return listener >= 0; }

static int is_recent(int64_t start) { return (uint64_t)(now() - start) < START_AGAIN_AFTER; }

static int await_the_listener(void) {
    for (int64_t start; (start = board[STARTED_AT]) != board[LISTENS_SINCE] && is_recent(start);)
        usleep(200);
    return 1;
}

/* Notes wait in the socket until Python gets round to starting the filler. `before` is the start
   whose socket has refused us, so that a later one's is never replaced. */
static int listen_for_the_filler(const struct sockaddr_un *address, int64_t before) {
    int64_t start = now();
    if (is_recent(board[STARTED_AT]) || board[STARTED_AT] != before) return await_the_listener();
    if (board[STARTS] >= MOST_STARTS || !can_ask_python()) return 0;
    if (!atomic_compare_exchange_strong(&board[STARTED_AT], &before, start)) return await_the_listener();
    board[STARTS]++;
    board[FILLER] = STARTING;
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    unlink(address->sun_path);
    int listens = made >= 0 && !bind(made, (struct sockaddr *)address, sizeof *address) && !listen(made, BACKLOG);
    board[LISTENS_SINCE] = start;
    if (!listens && made >= 0) close(made);
    if (!listens) return 0;
    listener = made;
    ask_for_the_filler();
    return 1;
}

/* Return the connection on which a message went, or -1. The filler hangs up on a slow sender. */
static int deliver(const Setup *in, const struct msghdr *message) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, in->filler, sizeof address.sun_path - 1);
    for (int left = MOST_SENDS, is_connected = 1; left && is_connected; left--) {
        int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (line < 0) break;
        int64_t start = board[STARTED_AT];
        is_connected = !connect(line, (struct sockaddr *)&address, sizeof address);
        if (!is_connected && errno != EAGAIN && listen_for_the_filler(&address, start))
            is_connected = !connect(line, (struct sockaddr *)&address, sizeof address);
        if (is_connected && sendmsg(line, message, MSG_NOSIGNAL) >= 0) return line;
        close(line);
    }
    return -1;
}

/* Descriptors in transit count against the user's limit, and torch needs that for its batches. */
static int may_lend(void) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)MOST(0, board[LENT]) < limit.rlim_cur / 4;
}

/* Send a note, and return the connection on which the filler may answer, or -1. */
int open_note(const Setup *in, File *file, int what, int64_t part, int lent, const void *more, size_t size) {
    int64_t head[] = {what, part, file->size, file->version, file->opened_at};
    struct iovec pieces[] = {{head, sizeof head}, {file->path, strlen(file->path) + 1},
                             {(void *)more, size}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 3};
    union {
        struct cmsghdr head;
        char room[CMSG_SPACE(sizeof lent)];
    } rights = {.room = {0}};
    if (lent >= 0) {
        rights.head.cmsg_len = CMSG_LEN(sizeof lent);
        rights.head.cmsg_level = SOL_SOCKET, rights.head.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&rights.head), &lent, sizeof lent);
        message.msg_control = &rights, message.msg_controllen = sizeof rights;
    }
    return deliver(in, &message);
}

static int send_note(const Setup *in, File *file, int what, int64_t part, int lent, const struct stat *status) {
    int line = open_note(in, file, what, part, lent, status, status ? sizeof *status : 0);
    if (line < 0) return 0;
    if (what == RELEASE) poll(&(struct pollfd){line, POLLIN}, 1, RELEASED_WITHIN);
    close(line);
    board[LENT] += lent >= 0;
    return 1;
}

int is_the_jobs_own(const Setup *in, const File *file) {
    return file->stamp.ctime >= in->began - CLOCK_TICK && is_path_marked(file->path);
}

/* Tell the filler something about a part, or once about the file if `part` is negative.

   It is lent the script's descriptor, since a second open may empty the page cache. But a lock by
   `flock` would then outlast the script's close, so it gets one that is opened before any read. */
void note(const Setup *in, File *file, int what, int64_t part, int descriptor) {
    if (is_dry_run || (what & MISSED && is_too_young(in, file->version))) return;
    if (part < 0 && (atomic_fetch_or(&file->noted, what) & what) == what) return;
    if (what & (MISSED | OWED) && is_the_jobs_own(in, file)) return name_unserved(in, file, WAS_WRITTEN);
    int lent = -1, locks = locks_on(file);
    if (descriptor >= 0 && (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY && may_lend()) {
        if (!(locks & FLOCKED)) lent = descriptor, file->is_lent = 1;
        if (locks == FLOCKED) lent = reopen(descriptor, O_RDONLY | O_CLOEXEC);
    }
    if (lent >= 0) mark_inode(LENT_OUT, xxh3(file->path, strlen(file->path)), 0);
    if (what == OWED || what == NEEDS_A_FILE) board[IS_OWED] = 1;
    if (!send_note(in, file, what, part, lent, NULL)) { /* the next read says it again */
        if (part < 0) file->noted &= ~what;
        if (what == OWED) file->parts[part].is_owed = 0;
    }
    if (lent >= 0 && lent != descriptor) close(lent);
}

/* Have the filler close a file. NFS keeps one that is deleted while open, and so its folder too. */
void take_back(const Setup *in, const char *path, int is_for_good) {
    if (!is_inode_marked(LENT_OUT, xxh3(path, strlen(path)), 0)) return;
    board[IS_OWED] = 1; /* or a filler that is starting would take its time */
    send_note(in, &(File){.path = (char *)path}, RELEASE, is_for_good, -1, NULL);
}

void note_status(const Setup *in, const char *name, uint64_t version, const struct stat *status) {
    File file = {.path = (char *)name, .version = version ^ in->mounts};
    if (!is_dry_run) send_note(in, &file, STATUS, 0, -1, status);
}

static int is_listed(int list, uint64_t pack) {
    uint64_t packs[512];
    for (ssize_t size; (size = read(list, packs, sizeof packs)) > 0;)
        for (size_t at = 0; at < size / sizeof pack; at++)
            if (packs[at] == pack) return 1;
    return 0;
}

/* As `Runs.pin`. The check of each pass looks at the packs that the run has pinned. */
int pin_in_run(const Setup *in, uint64_t pack) {
    char names[PATH_MAX];
    uint64_t tag = pack ^ in->run[RUN_STARTED];
    if (used_packs[pack % PACKS] == tag || is_dry_run) return 1;
    int list = open(in->pins, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (list < 0) return 0;
    int was_pinned = is_listed(list, pack), is_pinned = was_pinned || write(list, &pack, sizeof pack) > 0;
    close(list);
    snprintf(names, PATH_MAX, "%s/packs/%016llx.names", in->cache, (unsigned long long)pack);
    if (!was_pinned) utimensat(AT_FDCWD, names, NULL, 0);
    if (is_pinned) used_packs[pack % PACKS] = tag;
    return is_pinned;
}

void note_use(const Setup *in, File *file, uint64_t pack) {
    uint64_t tag = pack ^ in->began;
    if (has_run(in) && used_packs[pack % PACKS] == (pack ^ in->run[RUN_STARTED])) return;
    if (atomic_exchange(&used_packs[pack % PACKS], tag) != tag) note(in, file, USED, 0, -1);
}

/* Add to what the job's processes have had of a part from the source in this epoch, and return that.
   A word has a tag and the amount. A part whose word another has taken starts again. */
static int64_t tally(const File *file, int64_t number, int64_t more) {
    const uint64_t most = (1 << 24) - 1;
    uint64_t name[] = {file->inode, file->version, number, board[LATER_EPOCHS]};
    uint64_t hash = xxh3(name, sizeof name), tag = hash & ~most, amount;
    Word *word = &board[TALLIES_AT + hash % TALLIES];
    int64_t before = *word;
    do amount = LEAST(((before & ~most) == tag ? before & most : 0) + more, most);
    while (!atomic_compare_exchange_weak(word, &before, tag | amount));
    return amount;
}

/* A part is owed to the cache once the job has had a good share of it from the source. In a later
   epoch that is nearly all, so that the source sends at most a tenth more than without us. */
void note_fetched(const Setup *in, File *file, int64_t position, int64_t size) {
    if (is_too_young(in, file->version)) return;
    for (int64_t stop = LEAST(position + size, file->size); position < stop && !is_dry_run;) {
        int64_t number = position / PART_SIZE, end = LEAST((number + 1) * PART_SIZE, file->size);
        int64_t length = end - number * PART_SIZE, more = LEAST(end, stop) - position;
        int64_t enough = board[LATER_EPOCHS] ? length - length / UNREAD_SHARE_LATER : length / OWED_SHARE;
        Part *part = &file->parts[number];
        if (!part->is_owed && (file->size <= ALWAYS_WHOLE || tally(file, number, more) >= enough) &&
            !atomic_exchange(&part->is_owed, 1))
            note(in, file, OWED, number, -1);
        position = end;
    }
}

void name_unserved(const Setup *in, File *file, int reason) {
    if (is_dry_run || atomic_exchange(&file->is_named, 1)) return;
    if (board[UNSERVED]++ >= ALWAYS_NAMED && file->size <= board[LARGEST_UNSERVED]) return;
    board[LARGEST_UNSERVED] = MOST(board[LARGEST_UNSERVED], file->size);
    char line[PATH_MAX + 48];
    int size = snprintf(line, sizeof line, "%lld %d %s", (long long)file->size, reason, file->path);
    int list = open(in->unserved, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (list >= 0 && write(list, line, size + 1)) {}
    if (list >= 0) close(list);
}
