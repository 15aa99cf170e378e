/* Preloaded. A step is a call that changes or syncs a file under STEPS_UNDER. Each is noted in STEPS_LOG, and the
   process is killed instead of taking the one numbered KILL_AT_STEP, or halfway through it if it is a write. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_fatal(const char *call, const char *path, const char *target) {
    static int steps;
    const char *folder = getenv("STEPS_UNDER");
    if (strncmp(path, folder, strlen(folder))) return 0;
    int log = open(getenv("STEPS_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%s\t%s\t%s\n", call, path, target);
    close(log);
    return __sync_add_and_fetch(&steps, 1) == atoi(getenv("KILL_AT_STEP"));
}

static int is_fatal_on(const char *call, int descriptor) {
    char link[32], path[PATH_MAX] = "";
    sprintf(link, "/proc/self/fd/%d", descriptor);
    return descriptor > 2 && readlink(link, path, sizeof path - 1) > 0 && is_fatal(call, path, "");
}

static void die(void) {
    kill(getpid(), SIGKILL);
    pause();
}

ssize_t write(int descriptor, const void *data, size_t size) {
    if (is_fatal_on("write", descriptor)) REAL(write)(descriptor, data, size / 2), die();
    return REAL(write)(descriptor, data, size);
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t at) {
    if (is_fatal_on("write", descriptor)) REAL(pwrite64)(descriptor, data, size / 2, at), die();
    return REAL(pwrite64)(descriptor, data, size, at);
}

int fsync(int descriptor) {
    if (is_fatal_on("sync", descriptor)) die();
    return REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) { return fsync(descriptor); }

int rename(const char *path, const char *target) {
    if (is_fatal("rename", path, target)) die();
    return REAL(rename)(path, target);
}

int unlink(const char *path) {
    if (!access(path, F_OK) && is_fatal("unlink", path, "")) die();
    return REAL(unlink)(path);
}
