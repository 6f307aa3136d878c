// A libcuda.so.1 with no GPU behind it. Every call succeeds, and a launch is only counted and shown to a callback.
#include <stdint.h>
#include <stddef.h>

typedef void (*Observer)(const void *config, void *function, void **parameters);

uint64_t stub_launches = 0;
Observer stub_observer = NULL;
// The next load or launch returns this status, once.
int stub_load_status = 0, stub_launch_status = 0;

static int take(int *status) {
    int taken = *status;
    *status = 0;
    return taken;
}

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
    if (stub_launch_status) return take(&stub_launch_status);
    stub_launches++;
    if (stub_observer) stub_observer(config, function, parameters);
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    static uintptr_t loaded = 0;
    *module = (void *)++loaded;
    return take(&stub_load_status);
}

int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return 0; }
int cuCtxGetCurrent(void **context) { *context = &stub_launches; return 0; }
int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) { *address = pointer; return 0; }
// Enough shared memory and threads for any kernel.
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 48 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = 1024; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }

int cuGetErrorString(int status, const char **text) {
    *text = status == 2 ? "out of memory" : "unknown error";
    return 0;
}

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
