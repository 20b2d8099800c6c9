// Both libcuda and libnvidia-ml. nvidia.py defines GPUS, DRIVER, CUDA, ERROR and HANGS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ULL << 20)
#define COUNT ((int)(sizeof gpus / sizeof *gpus))

typedef struct {
  const char *name;
  int capability, listed_mib, cuda_mib, used_mib, is_integrated;
} Gpu;

static Gpu gpus[] = {GPUS};
static int visible[16], visible_count;

// ---- CUDA: devices

int cuInit(unsigned flags) {
  while (HANGS) sleep(1);
  if (ERROR) return ERROR;
  const char *listed = getenv("CUDA_VISIBLE_DEVICES");
  char *rest = strdup(listed ? listed : "0,1,2,3,4,5,6,7");
  visible_count = 0;
  for (char *each = strtok(rest, ","); each && atoi(each) >= 0 && atoi(each) < COUNT; each = strtok(NULL, ","))
    visible[visible_count++] = atoi(each);
  return visible_count ? 0 : 100;
}

int cuDriverGetVersion(int *version) { return *version = CUDA, 0; }
int cuDeviceGetCount(int *count) { return *count = visible_count, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int length, int device) { return strncpy(name, gpus[visible[device]].name, length), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, visible[device], 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = gpus[visible[device]].cuda_mib * MIB, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  Gpu gpu = gpus[visible[device]];
  switch (attribute) {
    case 18: return *value = gpu.is_integrated, 0;
    case 75: return *value = gpu.capability / 10, 0;
    case 76: return *value = gpu.capability % 10, 0;
    case 97: return *value = 1024 * (gpu.capability == 90 ? 227 : 99), 0;
  }
  return 1;
}

// ---- CUDA: kernels. A launch goes to `on_launch`, which a test sets.

typedef struct {
  char name[64];
  unsigned most_shared;
} Function;

static __thread void *context;
void (*on_launch)(const char *name, const unsigned *shape, void *stream, void **parameters);

int cuCtxGetCurrent(void **current) { return *current = context, 0; }
int cuCtxSetCurrent(void *current) { return context = current, 0; }
int cuDevicePrimaryCtxRetain(void **primary, int device) { return *primary = gpus, 0; }
int cuFuncSetCacheConfig(Function *function, int preference) { return 0; }
int cuFuncGetAttribute(int *value, int attribute, Function *function) { return *value = attribute ? 0 : 1024, 0; }

int cuModuleLoadData(void **module, const void *image) {
  if (!context) return 201;
  return memcmp(image, "\177ELF", 4) ? 200 : (*module = gpus, 0);
}

int cuModuleGetFunction(Function **function, void *module, const char *name) {
  *function = calloc(1, sizeof **function);
  strncpy((*function)->name, name, 63);
  (*function)->most_shared = 48 * 1024;
  return 0;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
  return attribute == 8 ? (function->most_shared = value, 0) : 1;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void *stream, void **parameters, void **extra) {
  if (!context) return 201;
  if (!(x && y && z) || threads_y != 1 || threads_z != 1 || shared > function->most_shared || extra) return 1;
  unsigned shape[] = {x, y, z, threads, shared};
  on_launch(function->name, shape, stream, parameters);
  return 0;
}

int cuGetProcAddress_v2(const char *name, void **address, int version, unsigned long long flags, int *status) {
  *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (status) *status = !*address;
  return 0;
}

// ---- NVML, which ignores CUDA_VISIBLE_DEVICES. A call that is not here is one that the driver lacks.

int nvmlInitWithFlags(unsigned flags) { return ERROR == 803 ? 18 : 0; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "an error"; }
int nvmlSystemGetDriverVersion(char *version, unsigned length) { return strncpy(version, DRIVER, length), 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = COUNT, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { return *gpu = &gpus[COUNT - 1 - index], 0; }
int nvmlDeviceGetName(Gpu *gpu, char *name, unsigned length) { return strncpy(name, gpu->name, length), 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **gpu) {
  unsigned index;
  return sscanf(uuid, "GPU-%2x", &index) == 1 ? (*gpu = &gpus[index], 0) : 6;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, unsigned long long *memory) {
  if (gpu->is_integrated) return 3;
  memory[0] = gpu->listed_mib * MIB;
  memory[1] = (gpu->cuda_mib - gpu->used_mib) * MIB;
  memory[2] = memory[0] - memory[1];
  return 0;
}
