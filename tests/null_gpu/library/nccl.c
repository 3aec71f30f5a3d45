// Collectives are counted and reach no peer, so one process can be any rank of any world. Faults:
//   nccl        the communicator's asynchronous error, as when a peer has died
//   nccl_init   making a communicator gives that code
#include "null_gpu.h"

typedef struct {
  char bytes[128];
} unique_id;
typedef struct {
  int ranks;
} communicator;

static size_t width(int data_type) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[data_type];
}

static int connect(communicator **made, int ranks) {
  *made = malloc(sizeof **made);
  (*made)->ranks = ranks;
  return fault("nccl_init");
}

int ncclGetUniqueId(unique_id *id) { return memset(id, 1, sizeof *id), 0; }
int ncclCommInitRankConfig(communicator **made, int ranks) { return connect(made, ranks); }
int ncclCommInitRankScalable(communicator **made, int ranks) { return connect(made, ranks); }
int ncclCommGetAsyncError(communicator *peers, int *error) { return *error = fault("nccl"), 0; }

// Bytes are those of the whole tensor: what is gathered, or what is reduced.
int ncclAllGather(void *from, void *to, size_t values, int data_type, communicator *peers) {
  count(ALL_GATHERS, 1);
  count(ALL_GATHER_BYTES, values * width(data_type) * peers->ranks);
  return 0;
}

int ncclReduceScatter(void *from, void *to, size_t values, int data_type, int operation,
                      communicator *peers) {
  count(REDUCE_SCATTERS, 1);
  count(REDUCE_SCATTER_BYTES, values * width(data_type) * peers->ranks);
  return 0;
}

int ncclAllReduce(void *from, void *to, size_t values, int data_type) {
  count(ALL_REDUCES, 1);
  count(ALL_REDUCE_BYTES, values * width(data_type));
  return 0;
}
