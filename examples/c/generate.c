/* Continues prompts with GPT-2, choosing the likeliest token at each step.
 *
 *     python examples/c/export.py build/gpt2
 *     cc -O2 -Ibuild/gpt2 examples/c/generate.c build/gpt2/gpt2.o -lpthread -lm -o build/generate
 *     build/generate build/gpt2/gpt2.weights 32 464,749,1593,1693,286,257,17050,318
 *
 * A prompt is a list of token ids. Each one gets a thread and a session of its own, and a line of
 * the output. The times go to the standard error. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "gpt2.h"

/* The inputs are the new tokens, the position of the first of them, and then the caches. */
enum { TOKENS, START, FIRST_CACHE };
enum { END_OF_TEXT = 50256, MOST_PROMPTS = 64 };

typedef struct {
    const char *weights;
    int threads;
    int64_t *tokens; /* The prompt, and then what follows it. */
    int64_t prompt_length, length, most_length;
    int failed;
    double opened, prefilled, finished; /* Seconds since the thread started. */
} text;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *zeros(int64_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) {
        fprintf(stderr, "error: out of memory\n");
        exit(1);
    }
    return memory;
}

static stagec_tensor new_cache(const stagec_spec *spec) {
    int64_t count = 1;
    for (int axis = 0; axis < spec->rank; axis++) count *= spec->shape[axis];
    return (stagec_tensor){spec->dtype, spec->rank, spec->shape, zeros(count, sizeof(float))};
}

static int64_t likeliest(const stagec_tensor *logits) {
    const float *scores = logits->data;
    float highest = scores[0];
    int64_t best = 0;
    for (int64_t token = 1; token < logits->shape[0]; token++) {
        if (scores[token] > highest) highest = scores[best = token];
    }
    return best;
}

/* Feeds the prompt in one run, and then each new token in another. It gives 0 on success. */
static int generate(gpt2_session *session, text *t, double started) {
    int64_t start = 0, count = 0;
    stagec_tensor inputs[gpt2_input_count], logits;
    inputs[START] = (stagec_tensor){STAGEC_INT64, 0, NULL, &start};
    for (int i = FIRST_CACHE; i < gpt2_input_count; i++) {
        inputs[i] = new_cache(&gpt2_input_specs()[i]);
    }

    int status = 0;
    for (; t->length < t->most_length; start += count) {
        count = t->length - start;
        inputs[TOKENS] = (stagec_tensor){STAGEC_INT64, 1, &count, t->tokens + start};
        if ((status = gpt2_run(session, inputs, &logits))) break;
        int64_t token = likeliest(&logits);
        t->finished = now() - started;
        if (start == 0) t->prefilled = t->finished;
        if (token == END_OF_TEXT) break;
        t->tokens[t->length++] = token;
    }
    for (int i = FIRST_CACHE; i < gpt2_input_count; i++) free(inputs[i].data);
    return status;
}

static void *work(void *argument) {
    text *t = argument;
    double started = now();
    gpt2_session *session = gpt2_open(t->weights, t->threads);
    t->opened = now() - started;
    t->failed = !session || generate(session, t, started);
    if (t->failed) fprintf(stderr, "error: %s\n", gpt2_error());
    gpt2_close(session);
    return NULL;
}

/* Reads a prompt such as "464,749", to which `wanted` tokens are added. It gives 0 on success. */
static int read_prompt(text *t, const char *list, int64_t wanted) {
    /* A cache has the shape [1, heads, context, head size]. The last token needs no place in it. */
    int64_t context = gpt2_input_specs()[FIRST_CACHE].shape[2];
    t->tokens = zeros(context + 1, sizeof(int64_t));
    for (char *end; t->length < context; list = end + 1) {
        t->tokens[t->length++] = strtoll(list, &end, 10);
        if (end == list || (*end && *end != ',')) break;
        if (*end) continue;
        t->prompt_length = t->length;
        t->most_length = wanted <= context - t->length ? t->length + wanted : context + 1;
        return 0;
    }
    fprintf(stderr, "error: a prompt is 1 to %ld token ids, joined by commas\n", (long)context);
    return 1;
}

static void print(const text *t) {
    for (int64_t i = t->prompt_length; i < t->length; i++) {
        printf(i > t->prompt_length ? ",%ld" : "%ld", (long)t->tokens[i]);
    }
    printf("\n");
    fprintf(stderr, "Opened in %.1f ms. Prefill: %ld tokens in %.1f ms.", t->opened * 1e3,
            (long)t->prompt_length, (t->prefilled - t->opened) * 1e3);
    long steps = t->length - t->prompt_length - 1;
    if (steps > 0) {
        fprintf(stderr, " Decode: %ld tokens at %.2f tokens/s.", steps,
                steps / (t->finished - t->prefilled));
    }
    fprintf(stderr, "\n");
}

int main(int argc, char **argv) {
    int count = argc - 3, failed = 0;
    int64_t wanted = argc > 2 ? strtoll(argv[2], NULL, 10) : 0;
    if (count < 1 || count > MOST_PROMPTS || wanted < 1) {
        fprintf(stderr, "usage: %s WEIGHTS TOKENS_TO_GENERATE PROMPT...\n", argv[0]);
        return 2;
    }
    text texts[MOST_PROMPTS];
    for (int i = 0; i < count; i++) {
        /* One prompt gets all cores. Several would compete for them, so each gets one thread. */
        texts[i] = (text){.weights = argv[1], .threads = count == 1 ? 0 : 1};
        failed |= read_prompt(&texts[i], argv[3 + i], wanted);
    }

    pthread_t threads[MOST_PROMPTS];
    int running = 0;
    for (; !failed && running < count; running++) {
        if ((failed = pthread_create(&threads[running], NULL, work, &texts[running]) != 0)) {
            fprintf(stderr, "error: a thread cannot be started\n");
            break;
        }
    }
    for (int i = 0; i < running; i++) {
        pthread_join(threads[i], NULL);
        failed |= texts[i].failed;
    }
    for (int i = 0; i < count; i++) {
        if (!failed) print(&texts[i]);
        free(texts[i].tokens);
    }
    return failed;
}
