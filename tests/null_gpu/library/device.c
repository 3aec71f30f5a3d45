// Finding the devices and their properties: an H100, or with NULL_GPU_SM=80 an A100.
#include "null_gpu.h"
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#define CUDA_VERSION 13000

__thread int current_device;
static __thread cudaError_t last_error;
static pid_t driver_owner;
static unsigned contexts;

cudaError_t remember(cudaError_t error) { return error ? last_error = error : cudaSuccess; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error ? error : fault("cuda");
}

// As with the real driver: once started, it is unusable in a forked child.
cudaError_t start_driver(void) {
  if (!driver_owner) driver_owner = getpid();
  return remember(driver_owner == getpid() ? fault("driver") : cudaErrorInitializationError);
}

size_t device_memory(void) { return setting("MIB", 81079) << 20; }

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return setting("SM", 90) / 10;
    case cudaDevAttrComputeCapabilityMinor: return setting("SM", 90) % 10;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .totalGlobalMem = device_memory(),
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .minor = attribute(cudaDevAttrComputeCapabilityMinor),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .pciBusID = device,
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
  };
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  int hopper = properties->major == 9;
  strcpy(properties->name, hopper ? "NVIDIA H100 80GB HBM3" : "NVIDIA A100-SXM4-80GB");
  return start_driver();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *devices) {
  *devices = setting("COUNT", 8);
  return start_driver();
}

cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return start_driver();
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  contexts |= 1u << device;
  return start_driver();
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  char second[128];
  snprintf(second, sizeof second, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, second) ?: dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver's own interface, which Triton uses. Its codes and attributes are the runtime's.
int cuInit(unsigned flags) { return start_driver(); }
int cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
int cuGetExportTable() { return cudaErrorNotSupported; }
int cuGetProcAddress_v2() { return cudaErrorNotSupported; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuCtxGetDevice(int *device) { return *device = current_device, 0; }
int cuCtxGetCurrent(void **context) { return *context = new_handle(), 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = new_handle(), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = attribute(which), 0; }

int cuGetErrorString(int code, const char **words) {
  void *runtime = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
  const char *(*describe)(int) = dlsym(runtime, "cudaGetErrorString");
  return *words = describe(code), 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return 0;
}

// NVML, which counts the devices without starting the driver.
int nvmlDeviceGetCount_v2(int *devices) { return *devices = setting("COUNT", 8), 0; }
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses() { return 0; }
int nvmlSystemGetCudaDriverVersion_v2() { return 0; }
