#define _GNU_SOURCE
#include "crew.h"

#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "thread.h"

void jobs_add(Jobs *jobs, Job *job) {
    job->next = NULL, job->previous = jobs->last;
    *(jobs->last ? &jobs->last->next : &jobs->first) = job;
    jobs->last = job, jobs->count++;
}

void jobs_remove(Jobs *jobs, Job *job) {
    *(job->previous ? &job->previous->next : &jobs->first) = job->next;
    *(job->next ? &job->next->previous : &jobs->last) = job->previous;
    jobs->count--;
}

void mounts_release(Mounts *mounts) {
    if (mounts && !--mounts->users) free(mounts);
}

static void drop(Jobs *jobs, Job *job) {
    jobs_remove(jobs, job);
    mounts_release(job->mounts);
    free(job->file.data);
    free(job);
}

void jobs_free(Jobs *jobs) {
    while (jobs->first) drop(jobs, jobs->first);
}

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static struct timespec from_now(double seconds) {
    int64_t then = nanoseconds(CLOCK_MONOTONIC) + (int64_t)(seconds * 1e9);
    return (struct timespec){then / 1000000000, then % 1000000000};
}

static void init_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

Crew *crew_new(double idle) {
    Crew *crew = calloc(1, sizeof *crew);
    if (crew) {
        pthread_mutex_init(&crew->mutex, NULL);
        init_condition(&crew->called);
        crew->users = 1, crew->idle = idle;
    }
    return crew;
}

void crew_release(Crew *crew) {
    pthread_mutex_lock(&crew->mutex);
    int is_last = !--crew->users;
    pthread_mutex_unlock(&crew->mutex);
    if (is_last) {
        pthread_cond_destroy(&crew->called);
        pthread_mutex_destroy(&crew->mutex);
        free(crew);
    }
}

/* Called with the mutex, which it lets go of meanwhile. */
static void run_first(Crew *crew) {
    Job *job = crew->queued.first;
    jobs_remove(&crew->queued, job);
    jobs_add(&crew->running, job);
    job->asked = nanoseconds(CLOCK_REALTIME), job->began = nanoseconds(CLOCK_MONOTONIC) / 1e9;
    pthread_mutex_unlock(&crew->mutex);
    read_file(&job->file);
    double ended = nanoseconds(CLOCK_MONOTONIC) / 1e9;
    pthread_mutex_lock(&crew->mutex);
    job->seconds = ended - job->began;
    if (!job->port) return drop(&crew->running, job);
    jobs_remove(&crew->running, job);
    jobs_add(&job->port->done, job);
    if (job->port->done.count >= job->port->awaited) pthread_cond_signal(&job->port->ready);
}

static int is_called(Crew *crew) {
    struct timespec until = from_now(crew->idle);
    crew->awake--, crew->parked++;
    while (!crew->calls && !pthread_cond_timedwait(&crew->called, &crew->mutex, &until)) {}
    if (!crew->calls) return crew->parked--, 0;
    return crew->calls--, 1;
}

static void *work(void *argument) {
    Crew *crew = argument;
    /* So that a reply does not take the core from the thread that commits or decodes. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    pthread_mutex_lock(&crew->mutex);
    do {
        while (crew->queued.first && crew->running.count < crew->width) run_first(crew);
    } while (is_called(crew));
    pthread_mutex_unlock(&crew->mutex);
    crew_release(crew);
    return NULL;
}

static int start(Crew *crew) {
    pthread_t thread;
    if (!start_thread(&thread, work, crew)) return 0;
    pthread_detach(thread);
    return 1;
}

void crew_submit(Crew *crew, Jobs *jobs) {
    pthread_mutex_lock(&crew->mutex);
    for (Job *job; (job = jobs->first); jobs_add(&crew->queued, job)) jobs_remove(jobs, job);
    pthread_mutex_unlock(&crew->mutex);
}

int crew_set_width(Crew *crew, int width) {
    pthread_mutex_lock(&crew->mutex);
    crew->width = width;
    while (crew->awake < width && crew->awake < crew->running.count + crew->queued.count) {
        crew->awake++;
        if (crew->parked) {
            crew->parked--, crew->calls++;
            pthread_cond_signal(&crew->called);
            continue;
        }
        crew->users++;
        pthread_mutex_unlock(&crew->mutex);
        int is_started = start(crew);
        pthread_mutex_lock(&crew->mutex);
        if (!is_started) { /* the process is at its limit; the threads that it has will do */
            crew->awake--, crew->users--;
            break;
        }
    }
    int is_staffed = crew->awake || !width || !crew->queued.count;
    pthread_mutex_unlock(&crew->mutex);
    return is_staffed;
}

void crew_run_one(Crew *crew) {
    pthread_mutex_lock(&crew->mutex);
    if (crew->queued.first) run_first(crew);
    pthread_mutex_unlock(&crew->mutex);
}

Port *port_new(Crew *crew) {
    Port *port = calloc(1, sizeof *port);
    if (port) {
        init_condition(&port->ready);
        pthread_mutex_lock(&crew->mutex);
        port->crew = crew, crew->users++;
        pthread_mutex_unlock(&crew->mutex);
    }
    return port;
}

/* Forget one job, or all of them if `ticket` is negative. One that is running goes on unseen. */
void port_cancel(Port *port, int64_t ticket) {
    Crew *crew = port->crew;
    pthread_mutex_lock(&crew->mutex);
    Jobs *lists[] = {&crew->queued, &port->done, &crew->running};
    for (int i = 0; i < 3; i++)
        for (Job *job = lists[i]->first, *next; job; job = next) {
            next = job->next;
            if (job->port != port || (ticket >= 0 && job->ticket != ticket)) continue;
            job->port = NULL;
            if (lists[i] != &crew->running) drop(lists[i], job);
        }
    pthread_mutex_unlock(&crew->mutex);
}

void port_free(Port *port) {
    port_cancel(port, -1);
    pthread_cond_destroy(&port->ready);
    crew_release(port->crew);
    free(port);
}

void port_wake(Port *port) {
    pthread_mutex_lock(&port->crew->mutex);
    port->is_woken = 1;
    pthread_cond_signal(&port->ready);
    pthread_mutex_unlock(&port->crew->mutex);
}

void port_gather(Port *port, int count, double timeout) {
    pthread_mutex_t *mutex = &port->crew->mutex;
    struct timespec until = from_now(timeout);
    pthread_mutex_lock(mutex);
    port->awaited = count;
    while (port->done.count < count && !pthread_cond_timedwait(&port->ready, mutex, &until)) {}
    port->awaited = 0;
    pthread_mutex_unlock(mutex);
}

Jobs port_take(Port *port, double timeout) {
    pthread_mutex_t *mutex = &port->crew->mutex;
    struct timespec until = from_now(timeout);
    pthread_mutex_lock(mutex);
    while (timeout > 0 && !port->done.count && !port->is_woken &&
           !pthread_cond_timedwait(&port->ready, mutex, &until)) {}
    Jobs done = port->done;
    port->done = (Jobs){0}, port->is_woken = 0;
    pthread_mutex_unlock(mutex);
    return done;
}
