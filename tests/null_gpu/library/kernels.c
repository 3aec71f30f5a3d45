// Streams, events and launches. All work is finished as soon as it is queued, unless a test has
// planted one of these faults:
//   cuda    every call that reports errors gives that code, as after a fault in a kernel
//   hang    queued work never finishes
//   full    the queue is full, as behind a collective that waits for a peer: a launch blocks
#include "null_gpu.h"

static cudaError_t wait_for_device(void) {
  count(HOST_WAITS, 1);
  block_while("hang");
  return fault("cuda");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return fault("cuda") ?: fault("hang") || fault("nccl") ? cudaErrorNotReady : cudaSuccess;
}

// So slow that autotuning tries each kernel once.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1000;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new_handle(), cudaSuccess; }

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

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch();
}

int __cudaLaunchKernel() { return launch(); }
int cublasGemmEx() { return launch(); }
int cublasGemmStridedBatchedEx() { return launch(); }
int cublasLtMatmul() { return launch(); }
int cublasSgemm_v2() { return launch(); }
int cublasSgemmStridedBatched() { return launch(); }

// Compiled kernels come this way, from launchers that may hold Python's lock while they block.
int cuLaunchKernel() { return block_while("full"), launch(); }
int cuLaunchKernelEx() { return cuLaunchKernel(); }

#define MAKES_A_HANDLE(name) \
  int name(void **handle) { return *handle = new_handle(), 0; }
MAKES_A_HANDLE(__cudaGetKernel)
MAKES_A_HANDLE(cuModuleLoad)
MAKES_A_HANDLE(cuModuleLoadData)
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
