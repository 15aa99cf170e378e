/* Preloaded before libfaketime, which fixes a wait's length when it begins. Linux does not: a wait until a moment on
   the wall clock goes on for longer if that clock is set back meanwhile. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long long nanoseconds(const struct timespec *time) { return time->tv_sec * 1000000000LL + time->tv_nsec; }

int sem_timedwait(sem_t *semaphore, const struct timespec *until) {
    static __typeof__(&sem_clockwait) wait;
    if (!wait) wait = dlsym(dlopen("libc.so.6", RTLD_NOW), "sem_clockwait");
    for (;;) {
        struct timespec wall, steady;
        clock_gettime(CLOCK_REALTIME, &wall);
        syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &steady);
        long long left = nanoseconds(until) - nanoseconds(&wall), end = nanoseconds(&steady) + left;
        if (left <= 0) return sem_trywait(semaphore) ? (errno = ETIMEDOUT, -1) : 0;
        struct timespec deadline = {end / 1000000000, end % 1000000000};
        int result = wait(semaphore, CLOCK_MONOTONIC, &deadline);
        if (!result || errno != ETIMEDOUT) return result;
    }
}

/* Python sleeps by the steady clock, which libfaketime 0.9.10 shifts although it is told not to. */
int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    return syscall(SYS_clock_nanosleep, clock, flags, time, left) ? errno : 0;
}
