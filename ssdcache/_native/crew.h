/* Threads that read files. They never touch Python, come with the work and go when idle.
 *
 * One mutex guards a crew, its ports and their jobs, except the `file` of a job that is running.
 * A crew belongs to the process that made it: a forked child must call nothing on it.
 */
#include <pthread.h>

#include "file.h"

typedef struct Job Job;
typedef struct Port Port;

typedef struct {
    Job *first, *last;
    int count;
} Jobs;

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t called;
    Jobs queued, running;
    int width;         /* how many jobs may run at once */
    int awake, parked; /* threads */
    int calls;         /* parked threads that are to wake, and count as awake already */
    int users;         /* its owner, its ports and its threads */
    double idle;       /* seconds before a parked thread ends */
} Crew;

/* Where one fetcher's jobs arrive when they are done. */
struct Port {
    Crew *crew;
    pthread_cond_t ready;
    Jobs done;
    int is_woken;
    int awaited; /* how many jobs must be done to signal `ready` */
};

/* What the jobs that were submitted together share. */
typedef struct {
    _Atomic long users;
    size_t count;
    Mount mounts[];
} Mounts;

struct Job {
    Job *next, *previous;
    Port *port; /* NULL once nobody wants it */
    Mounts *mounts;
    int64_t ticket;
    int64_t asked;         /* when it began, in ns since 1970 */
    double began, seconds; /* by the monotonic clock */
    File file;
    char path[];
};

void jobs_add(Jobs *jobs, Job *job);
void jobs_remove(Jobs *jobs, Job *job);
void jobs_free(Jobs *jobs);
void mounts_release(Mounts *mounts);

Crew *crew_new(double idle);
void crew_release(Crew *crew);
void crew_submit(Crew *crew, Jobs *jobs);
int crew_set_width(Crew *crew, int width); /* false if jobs wait and no thread could be started */
void crew_run_one(Crew *crew);

Port *port_new(Crew *crew);
void port_free(Port *port);
void port_wake(Port *port);
void port_cancel(Port *port, int64_t ticket);
void port_gather(Port *port, int count, double timeout);
Jobs port_take(Port *port, double timeout);
