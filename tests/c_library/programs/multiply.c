/* Runs a model of one matrix: multiply WEIGHTS DTYPE ROWS COLUMNS INPUT_FILE OUTPUT_FILE.
   The outputs have four bytes in each element, and are written one after the other. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MOST_BYTES = 1 << 20, MOST_OUTPUTS = 8 };

int main(int count, char **arguments) {
    static _Alignas(64) char data[MOST_BYTES];
    if (count != 7) return 2;
    int64_t shape[] = {atoi(arguments[3]), atoi(arguments[4])};
    stagec_tensor input = {atoi(arguments[2]), 2, shape, data}, outputs[MOST_OUTPUTS] = {0};
    FILE *source = fopen(arguments[5], "rb"), *target = fopen(arguments[6], "wb");
    if (!source || !target || fread(data, 1, sizeof data, source) == sizeof data) return 2;

    model_session *session = model_open(arguments[1], 0);
    if (!session || model_run(session, &input, outputs)) {
        fprintf(stderr, "%s\n", model_error());
        return 1;
    }
    for (stagec_tensor *output = outputs; output->rank; output++) {
        fwrite(output->data, 4, (size_t)(output->shape[0] * output->shape[1]), target);
    }
    model_close(session);
    return fclose(target);
}
