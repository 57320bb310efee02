/* The tests of the C interface: `program NAME` runs one, and `program` lists them. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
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
    tensorheap_reset_peak();
    assert(stats().peak_bytes < MIB);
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

static void older_fork_handlers_wait_for_threads_that_allocate(void) { forks(3); }

static void *flush_all(void *unused) {
    for (;; usleep(100)) fflush(NULL);
}

static void *read_long_lines(void *stream) {
    for (char *line;; free(line), usleep(100)) {
        line = NULL;
        rewind(stream);
        getline(&line, &(size_t){0}, stream);
    }
}

static void streams_allocate_during_forks(void) {
    pthread_t thread;
    FILE *stream = tmpfile();
    fprintf(stream, "%4000000s", "");
    pthread_create(&thread, NULL, flush_all, NULL);
    pthread_create(&thread, NULL, read_long_lines, stream);
    forks(300);
    _exit(0);
}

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

static void check_files(void) { assert(fcntl(STDOUT_FILENO, F_GETFD) >= 0); }

static void the_process_ends_with_its_last_thread(void) {
    tensorheap_set(TENSORHEAP_DELAY_MS, 1000000);
    free(memset(malloc(64 * MIB), 1, 64 * MIB));
    atexit(check_files);
    pthread_exit(NULL);
}

static void our_thread_keeps_away_from_the_descriptors(void) {
    int lowest = dup(STDOUT_FILENO);
    for (int round = 0; round < 20; round++) {
        for (char *table = calloc(1, 64 * MIB), *at = table; at < table + 64 * MIB; at += 2 * MIB) *at = 1;
        for (int i = 0; i < 100000; i++) assert(close(lowest) == 0 && dup(STDOUT_FILENO) == lowest);
    }
}

static pthread_barrier_t all_freed;

static void *free_all(void *blocks) {
    for (void **block = blocks; *block; block++) free(*block);
    pthread_barrier_wait(&all_freed);
    return NULL;
}

/* glibc frees more after their destructors. One that got a cache then would count as alive, and keep our thread. */
static void threads_that_only_free_leave_nothing(void) {
    enum { THREADS = 16, MOST = 40 };
    pthread_barrier_init(&all_freed, NULL, THREADS + 1);
    for (int count = 0; count < MOST; count++) {
        void *blocks[THREADS][MOST] = {0};
        for (pthread_t i = 0, thread; i < THREADS; i++) {
            for (int j = 0; j < count; j++) blocks[i][j] = malloc(32);
            pthread_create(&thread, NULL, free_all, blocks[i]);
            pthread_detach(thread);
        }
        pthread_barrier_wait(&all_freed);
    }
    the_process_ends_with_its_last_thread();
}

/* It has more libraries with thread-local storage than glibc's first list holds. */
static void the_heap_grows_inside_dlopen(void) {
    /* As a crash reporter does. The linker then moves the loader's variable into the program. */
    assert(_r_debug.r_version);
    for (int kibibytes = 13000, status; kibibytes < 17000; kibibytes += 50) {
        if (fork() == 0) {
            while (kibibytes--) malloc(1024);
            _exit(!dlopen("./many.so", RTLD_NOW));
        }
        assert(wait(&status) > 0 && status == 0);
    }
}

static int threads(void) {
    struct stat folder;
    assert(stat("/proc/self/task", &folder) == 0);
    return folder.st_nlink - 2;
}

/* As a shell's child may. A thread of that child's would die in the middle of its parent's heap. */
static void the_heap_grows_after_vfork(void) {
    int status;
    if (vfork() == 0) _exit(!malloc(64 * MIB) || threads() != 1);
    assert(wait(&status) > 0 && status == 0);
    assert(malloc(64 * MIB) && threads() == 2);
}

/* As a sandbox's first process does. It ran no fork handlers, so its heap still counts on our thread. */
static void a_child_of_clone_does_not_wait_for_our_thread(void) {
    int status;
    tensorheap_set(TENSORHEAP_HUGE_PAGES, 0);
    assert(malloc(64 * MIB) && threads() == 2);
    /* Until it sleeps, and holds no lock. */
    usleep(100000);
    if (syscall(SYS_clone, (long)SIGCHLD, 0l, 0l, 0l, 0l) == 0) {
        alarm(20);
        forks(1);
        _exit(tensorheap_set(TENSORHEAP_BACKGROUND_THREAD, 0));
    }
    assert(wait(&status) > 0 && status == 0);
}

static void grow(void *unused) { free(memset(malloc(64 * MIB), 1, 64 * MIB)); }

/* Nobody would dismiss our thread, which would then run `exit` without the program's files. */
static void the_heap_grows_in_the_last_threads_last_destructor(void) {
    pthread_key_t key;
    free(malloc(1));
    pthread_key_create(&key, grow);
    pthread_setspecific(key, &key);
    the_process_ends_with_its_last_thread();
}

static void the_heap_grows_under_the_lock_of_default_attributes(void) {
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    cpu_set_t processors;
    pthread_attr_getaffinity_np(&attributes, sizeof processors, &processors);
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof processors, &processors);
    assert(pthread_setattr_default_np(&attributes) == 0);
    while (stats().live_bytes < 20 * MIB) pthread_getattr_default_np(&attributes);
}

static void twice(size_t size) {
    void *block = malloc(size);
    free(block);
    free(block);
}

static void *stock_up_and_sleep(void *unused) {
    void *blocks[400];
    for (int round = 0; round < 20; round++)
        for (size_t size = 1024; size <= 2048; size += 256) {
            for (int i = 0; i < 400; i++) blocks[i] = malloc(size);
            for (int i = 0; i < 400; i++) free(blocks[i]);
        }
    void *first = malloc(40), *second = malloc(40), *survivor = malloc(40);
    free(first), free(second), free(first);
    pause();
}

/* That thread has file descriptors of its own. */
static void stops_at_a_double_free_that_our_thread_finds(void) {
    memset(malloc(64 * MIB), 1, 64 * MIB);
    for (pthread_t i = 0, thread; i < 4; i++) pthread_create(&thread, NULL, stock_up_and_sleep, NULL);
    sleep(30);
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
        TEST(older_fork_handlers_wait_for_threads_that_allocate),
        TEST(streams_allocate_during_forks),
        TEST(threads_are_forked_beside_and_cancelled),
        TEST(joining_frees_much_thread_local_storage),
        TEST(the_process_ends_with_its_last_thread),
        TEST(our_thread_keeps_away_from_the_descriptors),
        TEST(threads_that_only_free_leave_nothing),
        TEST(the_heap_grows_inside_dlopen),
        TEST(the_heap_grows_after_vfork),
        TEST(a_child_of_clone_does_not_wait_for_our_thread),
        TEST(the_heap_grows_in_the_last_threads_last_destructor),
        TEST(the_heap_grows_under_the_lock_of_default_attributes),
        TEST(stops_at_a_double_free_that_our_thread_finds),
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
