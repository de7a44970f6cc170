/* A stand-in for NVIDIA's driver library, under the real cuda-bindings: a GPU whose memory is the
   host's. It appends what it was asked to zero or copy to the file in $STANDIN_CUDA_LOG. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static size_t left = (size_t)1539 << 20;

static void note(const char *what, size_t bytes) {
    FILE *log = fopen(getenv("STANDIN_CUDA_LOG"), "a");
    fprintf(log, "%s %s %zu\n", getenv("CUDA_VISIBLE_DEVICES"), what, bytes);
    fclose(log);
}

static int nothing(void) { return 0; }
static int unsupported(void) { return 801; }
static int init(unsigned flags) { return getenv("STANDIN_CUDA_BROKEN") ? 100 : 0; }
static int device(int *out, int ordinal) { *out = ordinal; return 0; }
static int context(void **out, int dev) { *out = &left; return 0; }
static int host_alloc(void **out, size_t bytes, unsigned flags) { *out = malloc(bytes); return 0; }

static int alloc(uint64_t *out, size_t bytes) {
    if (bytes > left) return 2;
    left -= bytes;
    *out = (uint64_t)malloc(bytes);
    return 0;
}

static int set(uint64_t at, unsigned char value, size_t bytes) {
    note(value ? "fill" : "zero", bytes);
    return 0;
}

static int copy(uint64_t to, const void *from, size_t bytes) {
    memcpy((void *)to, from, bytes / 64);
    note("copy", bytes);
    return 0;
}

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    const struct { const char *name; void *function; } table[] = {
        {"cuInit", init}, {"cuDeviceGet", device}, {"cuDevicePrimaryCtxRetain", context},
        {"cuCtxSetCurrent", nothing}, {"cuCtxSynchronize", nothing}, {"cuMemAlloc", alloc},
        {"cuMemHostAlloc", host_alloc}, {"cuMemsetD8", set}, {"cuMemcpyHtoD", copy},
        {"cuDriverGetVersion", cuDriverGetVersion},
    };
    *out = unsupported;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(name, table[i].name)) *out = table[i].function;
    return 0;
}
