#include <pthread.h>
#include <signal.h>

enum { STACK = 2 << 20 }; /* it also holds the thread-local data of every loaded library */

/* Start a thread, and tell whether the process could have one. Signals are left to the script's. */
static inline int start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}
