/* Prints a model's float32 output for the input of fixed shape that a file holds. */

#include <stdio.h>

#include "model.h"

int main(int argc, char **argv) {
    static float data[1 << 16];
    const stagec_spec *spec = model_input_specs();
    stagec_tensor input = {spec->dtype, spec->rank, spec->shape, data}, output;
    FILE *file = fopen(argv[argc - 1], "rb");
    if (!fread(data, 1, sizeof data, file)) return 2;
    fclose(file);

    model_session *session = model_open(argv[1], 0);
    if (!session || model_run(session, &input, &output)) {
        fprintf(stderr, "%s\n", model_error());
        return 1;
    }
    int64_t count = 1;
    for (int axis = 0; axis < output.rank; axis++) count *= output.shape[axis];
    for (int64_t i = 0; i < count; i++) printf("%.9g\n", ((float *)output.data)[i]);
    model_close(session);
    return 0;
}
