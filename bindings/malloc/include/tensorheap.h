/* Watching and steering tensorheap, when libtensorheap_malloc.so is linked or preloaded.
 * Allocation needs no header of its own: it is malloc. Any thread may call these at any time. */
#ifndef TENSORHEAP_H
#define TENSORHEAP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add fields at the end. */
struct tensorheap_stats {
    size_t live_bytes;   /* in blocks that the program holds */
    size_t cached_bytes; /* free, but kept for reuse */
    size_t mapped_bytes; /* reserved addresses */
    size_t peak_bytes;   /* the most that was live at once */
};

enum tensorheap_setting {
    TENSORHEAP_LIMIT_BYTES = 0,
    TENSORHEAP_CACHE_CAP_BYTES = 1,
    TENSORHEAP_DELAY_MS = 2,
    TENSORHEAP_HUGE_PAGES = 3,
    TENSORHEAP_BACKGROUND_THREAD = 4
};

/* No limit, or the default cap. */
#define TENSORHEAP_UNSET UINT64_MAX

/* Whether this process's malloc is the heap's. It is not if another allocator was loaded first. */
int tensorheap_is_active(void);

/* Pass sizeof *stats. */
void tensorheap_get_stats(struct tensorheap_stats *stats, size_t size);

/* Lowers peak_bytes to what is live now. */
void tensorheap_reset_peak(void);

/* These return 0, or EINVAL for a setting that this version does not know. */
int tensorheap_get(enum tensorheap_setting setting, uint64_t *value);
int tensorheap_set(enum tensorheap_setting setting, uint64_t value);

/* Gives all free pages back to the kernel now, as malloc_trim does. */
void tensorheap_trim(void);

#ifdef __cplusplus
}
#endif

#endif
