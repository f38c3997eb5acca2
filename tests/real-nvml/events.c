// XIDs. A test raises one by adding a line with its number to the file `0.xids` or `1.xids`.
#include "stand-in.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define QUEUE 64

static struct watch {
    int gpu, fd;
    NvHandle object;
    FILE *log;
    NvU32 xids[QUEUE];
    _Atomic unsigned raised, taken;
} watches[16];
static unsigned watch_count;

static void *follow_log(void *argument) {
    struct watch *watch = argument;
    for (char line[32];; usleep(20000)) {
        clearerr(watch->log);
        while (fgets(line, sizeof line, watch->log)) {
            watch->xids[watch->raised % QUEUE] = atoi(line);
            watch->raised++;
            eventfd_write(watch->fd, 1);
        }
    }
    return NULL;
}

// XIDs from before this call are not delivered.
void watch_xids(int gpu, NvHandle object, int fd) {
    if (watch_count == sizeof watches / sizeof *watches) return;
    struct watch *watch = &watches[watch_count++];
    *watch = (struct watch){.gpu = gpu, .fd = fd, .object = object, .log = fopen(own_file("%d.xids", gpu), "re")};
    fseek(watch->log, 0, SEEK_END);
    pthread_t thread;
    pthread_create(&thread, NULL, follow_log, watch);
}

NvU32 take_event(int fd, NvUnixEvent *event, NvU32 *more) {
    for (struct watch *watch = watches; watch < watches + watch_count; watch++) {
        eventfd_t one;
        if (watch->fd != fd || watch->taken == watch->raised || eventfd_read(fd, &one) != 0) continue;
        *event = (NvUnixEvent){.hObject = watch->object, .NotifyIndex = NV2080_NOTIFIERS_RC_ERROR, .info32 = watch->xids[watch->taken++ % QUEUE]};
        *more = watch->taken != watch->raised;
        return NV_OK;
    }
    return NV_ERR_OPERATING_SYSTEM;
}
