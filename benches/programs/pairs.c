/* Prints the nanoseconds that a malloc and its free take, in the best of many rounds, for batches of each length. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 300, PAIRS = 1 << 16, LONGEST = 256 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    size_t sizes[LONGEST];
    void *volatile blocks[LONGEST];
    for (int i = 0; i < LONGEST; i++) sizes[i] = exp2(4 + 6 * drand48());

    for (int batch = 1; batch <= LONGEST; batch *= 16) {
        double best = INFINITY;
        for (int round = 0; round < ROUNDS; round++) {
            double start = now();
            for (int done = 0; done < PAIRS; done += batch) {
                for (int i = 0; i < batch; i++) blocks[i] = malloc(sizes[(done + i) % LONGEST]);
                for (int i = 0; i < batch; i++) free(blocks[i]);
            }
            best = fmin(best, (now() - start) / PAIRS);
        }
        printf("%.2f\n", best);
    }
}
