// Streams, events and launches. All work is finished as soon as it is queued, unless a test has
// planted one of these faults, or one of nccl.c's:
//   cuda    every call that reports errors gives that code, as after a fault in a kernel
//   hang    work that is queued from now on never finishes
//   full    while work is stuck, the queue is full too: a compiled kernel's launch blocks
//   cublas  a matrix product gives that status
//   module  loading a compiled kernel gives that code
#include "null_gpu.h"
#include <unistd.h>

int launch_has_blocked;

struct CUevent_st {
  int behind_stuck_work;
};

static int stuck(void) { return (collective_is_stuck() || fault("hang")) && !fault("cuda"); }

static cudaError_t wait_for_device(void) {
  count(HOST_WAITS, 1);
  while (stuck()) usleep(20000);
  return fault("cuda");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return stuck() ? cudaErrorNotReady : fault("cuda");
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->behind_stuck_work ? cudaStreamQuery(0) : fault("cuda");
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->behind_stuck_work = stuck();
  return fault("cuda");
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

// So slow that autotuning tries each kernel once.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1000;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = calloc(1, sizeof **event), 0; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return *stream = new_handle(), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *node_count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  int version = setting("SM", 90);
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int which, void *function) {
  enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
  return *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == REGISTERS ? 32 : 0, 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
  return *blocks = 2, cudaSuccess;
}

static int launch(void) { return count(KERNELS, 1), 0; }
static int multiply(void) { return fault("cublas") ?: launch(); }

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch();
}

int __cudaLaunchKernel() { return launch(); }
int cublasGemmEx() { return multiply(); }
int cublasGemmStridedBatchedEx() { return multiply(); }
int cublasLtMatmul() { return multiply(); }
int cublasSgemm_v2() { return multiply(); }
int cublasSgemmStridedBatched() { return multiply(); }

// Compiled kernels come this way, from launchers that may hold Python's lock while they block.
int cuLaunchKernel() {
  while (fault("full") && stuck()) launch_has_blocked = 1, usleep(20000);
  return launch();
}

int cuLaunchKernelEx() { return cuLaunchKernel(); }

int cuModuleLoad(void **module) { return *module = new_handle(), fault("module"); }
int cuModuleLoadData(void **module) { return cuModuleLoad(module); }

#define MAKES_A_HANDLE(name) \
  int name(void **handle) { return *handle = new_handle(), 0; }
MAKES_A_HANDLE(__cudaGetKernel)
MAKES_A_HANDLE(cuModuleGetFunction)
MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  return *found = 1, 0;
}
