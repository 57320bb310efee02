/* The tests of the C interface: `program NAME` runs one, and `program` lists them. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tensorheap.h"

#define MIB (1ul << 20)
#define FAILS_WITH(code, call) (errno = 0, assert(!(call) && errno == code))

static struct tensorheap_stats stats(void) {
    struct tensorheap_stats found;
    tensorheap_get_stats(&found, sizeof found);
    return found;
}

static int is_all(const char *bytes, size_t count, char value) {
    return count == 0 || (bytes[0] == value && !memcmp(bytes, bytes + 1, count - 1));
}

static void every_size_and_alignment_can_be_used_in_full_and_resized(void) {
    for (size_t size = 0; size < 6 * MIB; size += 1 + size / 5)
        for (size_t align = 1; align <= 4 * MIB; align *= 4) {
            char *block = align == 1 ? malloc(size) : memalign(align, size), *neighbour = calloc(1, size);
            size_t usable = malloc_usable_size(block);
            assert(block && block != neighbour && usable >= size && (uintptr_t)block % (align < 16 ? 16 : align) == 0);
            memset(block, 7, usable);
            assert(is_all(neighbour, size, 0));
            block = realloc(block, 2 * usable + 1);
            assert((uintptr_t)block % 16 == 0 && is_all(block, usable, 7));
            block = realloc(block, size / 3 + 1);
            assert((uintptr_t)block % 16 == 0 && is_all(block, size / 3, 7));
            errno = EDOM;
            free(block);
            free(neighbour);
            assert(errno == EDOM);
        }
}

static void odd_requests_get_what_glibc_gives(void) {
    volatile size_t absurd = SIZE_MAX;
    void *kept = malloc(10), *out = kept;
    for (size_t size = absurd; size > 1ul << 50; size /= 2) {
        FAILS_WITH(ENOMEM, malloc(size));
        FAILS_WITH(ENOMEM, calloc(size, 3));
        FAILS_WITH(ENOMEM, realloc(kept, size));
        FAILS_WITH(ENOMEM, reallocarray(kept, size, 3));
        FAILS_WITH(ENOMEM, pvalloc(size));
        assert(posix_memalign(&out, 64, size) == ENOMEM && out == kept);
    }
    FAILS_WITH(EINVAL, memalign(absurd, 1));
    assert(posix_memalign(&out, 24, 8) == EINVAL && posix_memalign(&out, 4, 8) == EINVAL && out == kept);
    assert(posix_memalign(&out, 8, 0) == 0 && out && calloc(0, absurd) && realloc(NULL, 0));
    assert((uintptr_t)memalign(48, 1) % 64 == 0 && (uintptr_t)aligned_alloc(256, 1) % 256 == 0);
    assert((uintptr_t)valloc(1) % getpagesize() == 0 && malloc_usable_size(pvalloc(1)) >= (size_t)getpagesize());
    assert(malloc_usable_size(NULL) == 0 && realloc(kept, 0) == NULL);
    free(NULL);
}

static void the_header_watches_and_steers_the_heap(void) {
    uint64_t value;
    assert(tensorheap_get(TENSORHEAP_LIMIT_BYTES, &value) == 0 && value == TENSORHEAP_UNSET);
    assert(tensorheap_set(TENSORHEAP_LIMIT_BYTES, 12 * MIB) == 0);
    void *block = malloc(8 * MIB);
    assert(stats().live_bytes >= 8 * MIB && stats().peak_bytes < 12 * MIB);
    FAILS_WITH(ENOMEM, malloc(8 * MIB));
    free(block);
    assert(stats().cached_bytes >= 8 * MIB && malloc_trim(0) == 1 && stats().cached_bytes < MIB);
    for (int setting = TENSORHEAP_CACHE_CAP_BYTES; setting <= TENSORHEAP_BACKGROUND_THREAD; setting++)
        assert(tensorheap_set(setting, 0) == 0 && tensorheap_get(setting, &value) == 0 && value == 0);
    assert(tensorheap_set(99, 0) == EINVAL && tensorheap_get(99, &value) == EINVAL);
}

/* Setting our key then calls calloc. */
static void many_keys_come_before_ours(void) { free(malloc(1)); }

static void forks(int count) {
    for (int status; count > 0; count--) {
        if (fork() == 0) {
            free(malloc(40 * MIB));
            _exit(0);
        }
        assert(wait(&status) > 0 && status == 0);
    }
}

static void older_fork_handlers_allocate(void) { forks(3); }

static void *churn(void *unused) {
    for (unsigned seed = 1;; pthread_testcancel()) {
        free(malloc(1ul << rand_r(&seed) % 26));
        if (seed % 64 == 0) malloc_trim(0);
    }
}

static void threads_are_forked_beside_and_cancelled(void) {
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        pthread_create(&thread, NULL, churn, NULL);
        forks(3);
        pthread_cancel(thread);
        pthread_join(thread, NULL);
    }
}

/* glibc frees it under the lock that pthread_create takes. */
static void joining_frees_much_thread_local_storage(void) {
    void *(*fill_local)(void *) = dlsym(dlopen("./loaded.so", RTLD_NOW), "fill_local");
    pthread_t threads[16];
    for (int i = 0; i < 16; i++) pthread_create(&threads[i], NULL, fill_local, NULL);
    for (int i = 0; i < 16; i++) pthread_join(threads[i], NULL);
}

static void the_process_ends_with_its_last_thread(void) {
    memset(malloc(64 * MIB), 1, 64 * MIB);
    pthread_exit(NULL);
}

static void twice(size_t size) {
    void *block = malloc(size);
    free(block);
    free(block);
}

static void stops_at_a_small_block_freed_twice(void) { twice(40); }
static void stops_at_scratch_freed_twice(void) { twice(300000); }
static void stops_at_a_large_block_freed_twice(void) { twice(5 * MIB); }
static void stops_at_a_pointer_into_a_large_block(void) { free((char *)malloc(MIB) + 16); }
static void stops_at_a_pointer_to_the_stack(void) { free(&(int){0}); }
static void stops_at_realloc_of_a_static(void) { assert(realloc(stdout, 1)); }

#define TEST(name) {#name, name}

int main(int count, char **arguments) {
    const struct {
        const char *name;
        void (*run)(void);
    } tests[] = {
        TEST(every_size_and_alignment_can_be_used_in_full_and_resized),
        TEST(odd_requests_get_what_glibc_gives),
        TEST(the_header_watches_and_steers_the_heap),
        TEST(many_keys_come_before_ours),
        TEST(older_fork_handlers_allocate),
        TEST(threads_are_forked_beside_and_cancelled),
        TEST(joining_frees_much_thread_local_storage),
        TEST(the_process_ends_with_its_last_thread),
        TEST(stops_at_a_small_block_freed_twice),
        TEST(stops_at_scratch_freed_twice),
        TEST(stops_at_a_large_block_freed_twice),
        TEST(stops_at_a_pointer_into_a_large_block),
        TEST(stops_at_a_pointer_to_the_stack),
        TEST(stops_at_realloc_of_a_static),
    };
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        if (count == 1) puts(tests[i].name);
        else if (!strcmp(arguments[1], tests[i].name)) tests[i].run();
    }
    return !tensorheap_is_active();
}
