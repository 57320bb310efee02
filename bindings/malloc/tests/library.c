/* A library of the program under test. Linked, it starts before the heap does; it is also loaded by dlopen. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void allocate(void) {
    free(malloc(100));
    free(malloc(3 << 20));
}

/* As OpenBLAS ends its workers. */
static void await_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, (void *(*)(void *))allocate, NULL);
    pthread_join(thread, NULL);
}

__attribute__((constructor)) static void start(int count, char **arguments) {
    pthread_key_t key;
    if (count < 2) return;
    if (!strcmp(arguments[1], "many_keys_come_before_ours"))
        for (int i = 0; i < 40; i++) pthread_key_create(&key, NULL);
    if (!strcmp(arguments[1], "older_fork_handlers_allocate")) pthread_atfork(allocate, allocate, allocate);
    if (strstr(arguments[1], "older_fork_handlers_wait")) pthread_atfork(await_thread, NULL, NULL);
}

#ifdef LOADED
static __thread char local[4 << 20];

void *fill_local(void *unused) { return memset(local, 1, sizeof local); }
#endif
