/* In a job of several nodes, a miss may wait while the filler gets its bytes from another node.

   Nobody waits for much more than they asked for. A whole part is awaited only by a read of half
   its size, or by one that has been going onward. Any other gets just its own bytes, *relayed*. */
#include "hook.h"

#include <poll.h>
#include <sys/socket.h>

#define STARTS_WITHIN (10000 * MS)
#define LONGEST_WAIT (40000 * MS) /* the filler's own limits are below this */
#define ASK_AGAIN_AFTER (1000 * MS)
enum { LOOK_AT_THE_FILLER_EVERY = 100 }; /* ms */
/* A round trip costs little beside a read of this size. A smaller one goes the quicker way. */
enum { LARGE_READ = 64 << 10, MUCH_SOONER = 2, TRY_THE_OTHER_EVERY = 32 };
/* Reads go onward if they have come this far, or the shorter way in many steps, with small gaps. */
enum { LONG_WAY = MIB, SHORT_WAY = 128 << 10, MANY_STEPS = 8, LONGEST_GAP = 64 << 10 };
/* Until the nodes have met, so many files of less than this size are read from the source. */
enum { EARLY_FILES = 16, WORTH_MEETING_FOR = MIB };

int is_filler_working(void) {
    char path[32], text[256];
    int64_t pid = board[FILLER];
    if (pid <= 0) return pid == STARTING && !has_listener() && now() < board[STARTED_AT] + STARTS_WITHIN;
    snprintf(path, sizeof path, "/proc/%lld/stat", (long long)pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, text, sizeof text);
    if (file >= 0) close(file);
    const char *name_end = size > 0 ? memrchr(text, ')', size) : NULL;
    return name_end && name_end + 2 < text + size && !strchr("TtZX", name_end[2]);
}

/* Wait until the filler sends something or hangs up. A signal is the script's to deal with. */
int await_the_filler(int line, int64_t deadline, int heeds_signals) {
    do {
        int found = poll(&(struct pollfd){line, POLLIN}, 1, LOOK_AT_THE_FILLER_EVERY);
        if (found > 0 || (found < 0 && (errno != EINTR || heeds_signals))) return found > 0;
    } while (now() < deadline && is_filler_working());
    return 0;
}

static int may_ask(const Setup *in, const File *file) {
    int64_t peers = board[PEERS];
    return (peers == MEETING || peers == MET) && !is_dry_run && !is_too_young(in, file->version) &&
           !is_the_jobs_own(in, file) && is_filler_working();
}

static int is_worth_meeting_for(int64_t size) {
    return board[PEERS] != MEETING || size >= WORTH_MEETING_FOR || is_in_sample() ||
           board[EARLY_LOOKS]++ >= EARLY_FILES;
}

/* Return the filler's `Verdict`. If it has relayed bytes, `into` gets them. */
static int ask(const Setup *in, File *file, int what, Span span, char *into) {
    int64_t began = now(), deadline = began + LONGEST_WAIT;
    int line = open_note(in, file, what, 0, -1, &span, sizeof span);
    uint8_t verdict = REFUSED;
    if (line < 0) return REFUSED;
    if (await_the_filler(line, deadline, 1) && recv(line, &verdict, 1, 0) != 1) verdict = REFUSED;
    for (int64_t left = span.stop - span.start; into && verdict && left > 0;) {
        ssize_t got = await_the_filler(line, deadline, 1) ? recv(line, into, left, 0) : 0;
        if (got <= 0) verdict = REFUSED;
        else into += got, left -= got;
    }
    close(line);
    count_bytes(in, 0, PREFETCHED, now() - began);
    return verdict;
}

/* Return how far the reads before this one have gone onward, or 0 if that is too short to tell. */
int64_t follow_read(File *file, int64_t start, int64_t stop) {
    if (!board[PEERS]) return 0;
    if (llabs(start - atomic_exchange(&file->read_until, stop)) > LONGEST_GAP) file->way = file->steps = 0;
    int64_t way = atomic_fetch_add(&file->way, stop - start), steps = file->steps++;
    return way >= (steps >= MANY_STEPS ? SHORT_WAY : LONG_WAY) ? way : 0;
}

static int refused(Word *at) {
    *at = now();
    return 0;
}

static int was_refused(int64_t at) { return (uint64_t)(now() - at) < ASK_AGAIN_AFTER; }

/* Wait for the part in which a read has missed. The filler also sets out for those that follow. */
int await_part(const Setup *in, File *file, int64_t position, int64_t stop, int64_t way) {
    Part *part = &file->parts[position / PART_SIZE];
    int64_t unit = file->size <= LARGEST_PACKED ? file->size : PART_SIZE;
    int is_wanted = way || 2 * (stop - position) >= unit || file->size <= ALWAYS_WHOLE;
    if (!board[PEERS] || !is_wanted || was_refused(part->not_brought_at)) return 0;
    if (!may_ask(in, file) || !is_worth_meeting_for(file->size)) return 0;
    if (!ask(in, file, BRING, (Span){position, stop, way}, NULL)) return refused(&part->not_brought_at);
    look_again(file, position / PART_SIZE);
    return 1;
}

/* Keep a running mean of the time that a small read takes in one of the two ways. */
void note_pace(int word, int64_t size, int64_t taken) {
    int64_t mean = board[word];
    if (board[PEERS] && size < LARGE_READ && !is_dry_run) board[word] = mean ? mean + (taken - mean) / 8 : taken;
}

static int are_peers_quick(void) {
    int are_quick = board[SOURCE_PACE] && board[PEER_PACE] <= MUCH_SOONER * board[SOURCE_PACE];
    return are_quick == (++board[SMALL_READS] % TRY_THE_OTHER_EVERY != 0);
}

/* Read a range within one part from another node. A small one must come from a node that has it. */
int relay(const Setup *in, File *file, char *into, int64_t start, int64_t stop) {
    Part *part = &file->parts[start / PART_SIZE];
    int is_large = stop - start >= LEAST(LARGE_READ, file->size);
    if (!board[PEERS] || is_dry_run || was_refused(part->not_relayed_at)) return 0;
    if (board[PEERS] == MEETING && stop - start < WORTH_MEETING_FOR) return 0;
    if (!(is_large || are_peers_quick()) || !may_ask(in, file)) return 0;
    int64_t began = now();
    int verdict = ask(in, file, RELAY, (Span){start, stop, is_large}, into);
    note_pace(PEER_PACE, stop - start, now() - began);
    if (!verdict) return refused(&part->not_relayed_at);
    count_bytes(in, stop - start, verdict == SENT_BY_A_PEER ? RELAYED : UNCACHED, 0);
    return 1;
}

/* No fault can be caught, so the filler decides now whether a new mapping is to be brought whole. */
int await_mapping(const Setup *in, File *file, int64_t start, int64_t stop, int traits) {
    if (is_in_sample() && !file->is_brief) return 0; /* a sample is seldom all of a larger file */
    if (!may_ask(in, file) || !is_worth_meeting_for(stop - start)) return 0;
    if (!ask(in, file, MAPPED, (Span){start, stop, traits}, NULL)) return 0;
    look_again(file, 0);
    return 1;
}
