/* A stand-in for libcuda and libnvidia-ml: an H100, and an A100 with one MIG instance.
 *
 * STANDIN_CUDA and STANDIN_NVML each take "hang", "crash", or a status for the first call to return.
 * STANDIN_GPU takes "lost" (GPU 1), "latin" (GPU 0's name), "unified" (memory), or "old" (a CUDA 11 driver).
 * cuInit appends its process's id to the file STANDIN_LOG. CUDA_VISIBLE_DEVICES takes 0, 1 and MIG-.
 *
 * With -DREAL_HEADER, the compiler checks these signatures and constants against the toolkit's cuda.h.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef REAL_HEADER
#include <cuda.h>
_Static_assert(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == 16, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == 75, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == 76, "");
_Static_assert(CUDA_ERROR_NO_DEVICE == 100 && CUDA_ERROR_STUB_LIBRARY == 34, "");
_Static_assert(sizeof(CUuuid) == 16 && sizeof(CUdevice) == sizeof(int), "");
#else
typedef int CUresult, CUdevice, CUdevice_attribute;
typedef struct { char bytes[16]; } CUuuid;
#endif

typedef struct { const char *name; int major, processors, id; unsigned long long gibibytes; } Gpu;
static Gpu gpus[] = {
    {"NVIDIA H100", 9, 132, 0xa0, 80}, {"NVIDIA A100", 8, 108, 0xa1, 80}, {"NVIDIA A100 MIG 1g.10gb", 8, 14, 0xb2, 10},
};
static int visible[8], visible_count = -1;

static int is(const char *variable, const char *value) { return getenv(variable) && !strcmp(getenv(variable), value); }
static const char *name_of(Gpu *gpu) { return gpu == gpus && is("STANDIN_GPU", "latin") ? "NVIDIA H\xe9" : gpu->name; }

static int fault(const char *variable) {
    if (is(variable, "hang")) sleep(600);
    if (is(variable, "crash")) _exit(134);
    return getenv(variable) ? atoi(getenv(variable)) : 0;
}

CUresult cuInit(unsigned int flags) {
    FILE *log = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
    if (log) fprintf(log, "%d\n", getpid()), fclose(log);
    if (fault("STANDIN_CUDA")) return fault("STANDIN_CUDA");
    if (visible_count < 0) {
        char *list = strdup(getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1");
        visible_count = 0;
        for (char *entry = strtok(list, ","); entry && strchr("01M", *entry); entry = strtok(NULL, ","))
            visible[visible_count++] = *entry == 'M' ? 2 : *entry - '0';
    }
    return visible_count ? 0 : 100;
}
CUresult cuDriverGetVersion(int *version) { *version = is("STANDIN_GPU", "old") ? 11080 : 13000; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = visible_count; return visible_count < 0 ? 3 : 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = visible[ordinal]; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "%s", name_of(gpus + device)); return 0; }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) { *bytes = (gpus[device].gibibytes - 1) << 30; return 0; }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { memset(uuid, gpus[device].id, 16); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == 16 ? gpus[device].processors : attribute == 75 ? gpus[device].major : 0;
    return attribute == 16 || attribute == 75 || attribute == 76 ? 0 : 1;
}

int nvmlInitWithFlags(unsigned flags) { return fault("STANDIN_NVML"); }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.65.06"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = gpus + index; return index && is("STANDIN_GPU", "lost") ? 15 : 0; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { snprintf(text, size, "%s", name_of(gpu)); return 0; }
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) { *major = gpu->major, *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(Gpu *gpu, unsigned long long *memory) { *memory = gpu->gibibytes << 30; return is("STANDIN_GPU", "unified") ? 3 : 0; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { *count = 7; return gpu == gpus ? 3 : 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **instance) { *instance = gpus + 2; return slot == 2 ? 0 : 6; }
int nvmlDeviceGetGpuInstanceId(Gpu *gpu, unsigned *id) { *id = 5; return 0; }
int nvmlDeviceGetComputeInstanceId(Gpu *gpu, unsigned *id) { *id = 0; return 0; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    text += sprintf(text, gpu == gpus + 2 ? "MIG" : "GPU");
    for (int byte = 0; byte < 16; byte++) text += sprintf(text, byte == 0 || (byte > 3 && byte < 11 && byte % 2 == 0) ? "-%02x" : "%02x", gpu->id);
    return 0;
}

int ncclGetVersion(int *version) { *version = 22703; return 0; }
