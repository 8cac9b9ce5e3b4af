/* Uses two models in one program. It is both C and C++. */

#include <stdio.h>

#include "first.h"
#include "first.h"
#include "stagec_pool.h"

int main(int argc, char **argv) {
    float x[] = {1, 2, 3};
    int64_t shape[] = {3};
    stagec_tensor input = {STAGEC_FLOAT32, 1, shape, x}, between, output;
    first_session *first = first_open(argv[argc - 2], 0);
    stagec_pool_session *second = stagec_pool_open(argv[argc - 1], 0);
    if (first_run(first, &input, &between) || stagec_pool_run(second, &between, &output)) return 1;
    printf("%g\n", *(float *)output.data);

    input.rank = 0;
    if (!first_run(first, &input, &between) || *stagec_pool_error()) return 2;
    const stagec_spec *spec = first_input_specs();
    printf("%s\n%s\n%d %d\n", first_error(), spec->name, (int)spec->shape[0], first_input_count);
    first_close(first);
    stagec_pool_close(second);
    return 0;
}
