/* Loads a shared library, runs it before and after a fork, and unloads it, several times over. */

#define _GNU_SOURCE

#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define FIND(library, name) (__extension__(__typeof__(&name)) dlsym(library, #name))

enum { COUNT = 3000 };

static int count_threads(void) {
    char line[256];
    int count = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
    fclose(status);
    return count;
}

static float last_output(void *library, model_session *session) {
    static int64_t tokens[COUNT], shape[] = {COUNT};
    stagec_tensor input = {STAGEC_INT64, 1, shape, tokens}, outputs[model_output_count];
    assert(FIND(library, model_run)(session, &input, outputs) == 0);
    return ((float *)outputs[0].data)[outputs[0].shape[0] * outputs[0].shape[1] - 1];
}

int main(int argc, char **argv) {
    assert(argc == 3);
    for (int round = 0; round < 3; round++) {
        void *library = dlopen(argv[1], RTLD_NOW);
        assert(!FIND(library, model_open)(argv[1], 0));
        model_session *session = FIND(library, model_open)(argv[2], 0);
        float expected = last_output(library, session);

        int status;
        if (fork() == 0) {
            if (round) assert(last_output(library, session) == expected);
            FIND(library, model_close)(session);
            _exit(0);
        }
        assert(wait(&status) > 0 && status == 0);

        FIND(library, model_close)(session);
        dlclose(library);
        assert(!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
        /* The system counts a thread for a moment after it has been joined. */
        for (int tries = 0; count_threads() > 1; tries++) assert(tries < 5000 && !usleep(1000));
    }
    return 0;
}
