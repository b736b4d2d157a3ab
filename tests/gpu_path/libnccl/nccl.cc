// One rank's libnccl, after init.cc, group.cc and enqueue.cc of NCCL 2.28 to 2.30.
// The peers are imagined. Each does as this rank does, and adds the same integers to a sum.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <utility>

#include "gpu.h"

namespace {

enum Result { Success = 0, InternalError = 3, InvalidArgument = 4, InvalidUsage = 5,
              RemoteError = 6, InProgress = 7 };
enum Peer { Alive, Dead, Aborted };
constexpr int Int64 = 4;

struct UniqueId { char bytes[128]; };
struct Config { size_t size; unsigned magic, version; int blocking; };

struct Comm {
  int size, rank;
  bool is_blocking;
  Peer peer;
  Result error = Success;
  bool is_starting = true, is_connecting = false, is_stopped = false, is_freed = false;
  std::set<std::string> connections;
};

struct Operation {
  Comm* comm;
  void* stream;
  std::string connection;  // made at the first operation that needs it
  std::function<void()> write;
};

auto& comms = *new std::vector<Comm*>;  // kept when freed, so that a second free is seen
bool peers_are_late;
Peer peer_after_start = Alive;
int transfers;

// What ncclGroupEnd will do.
thread_local int depth;
thread_local std::vector<Operation> operations;
thread_local std::vector<Comm*> aborts;

Result launch(gpu::Lock& lock, Operation operation) {
  Comm* comm = operation.comm;
  if (comm->connections.insert(operation.connection).second && comm->peer != Alive) {
    if (!comm->is_blocking) {
      comm->is_connecting = true;
      gpu::stalls++;
      return InProgress;
    }
    gpu::wait(lock, [&] { return comm->is_stopped; });
    return InternalError;
  }
  // A kernel that sees an abort flag, or data from one that saw it, ends like any other.
  gpu::enqueue(operation.stream, [=] {
    if (comm->is_stopped || comm->peer == Aborted) return true;
    if (comm->peer == Alive && operation.write) operation.write();
    return comm->peer == Alive;
  });
  return comm->is_blocking ? Success : InProgress;
}

Result finish_group(gpu::Lock& lock) {
  if (depth) return Success;
  for (Comm* comm : std::exchange(aborts, {})) {
    gpu::drain(lock);  // it waits for its own kernels, and freeing memory waits for all others
    comm->is_freed = true;
  }
  Result result = Success;
  for (auto& operation : std::exchange(operations, {}))
    if (result == Success || result == InProgress) result = launch(lock, operation);
  return result;
}

Result submit(Operation operation) {
  gpu::Lock lock(gpu::mutex);
  if (!operation.comm || operation.comm->is_freed) return InvalidArgument;
  if (operation.comm->is_stopped) return InvalidUsage;
  operations.push_back(operation);
  return finish_group(lock);
}

Result transfer(const char* direction, int peer, Comm* comm, void* stream) {
  transfers++;
  return submit({comm, stream, direction + std::to_string(peer)});
}

// The caller has no handle until this returns, so nothing can abort a blocking start.
Result start(Comm** handle, int size, int rank, const Config* config) {
  gpu::Lock lock(gpu::mutex);
  auto comm = new Comm{size, rank, config->blocking != 0, peer_after_start};
  comms.push_back(comm);
  if (comm->is_blocking) {
    gpu::wait(lock, [] { return !peers_are_late; });
    gpu::drain(lock);
  }
  gpu::stalls += comm->is_starting = peers_are_late;
  *handle = comm;
  return comm->is_blocking ? Success : InProgress;
}

void stop(Comm* comm) {
  if (comm->is_freed) {
    fputs("a communicator was used after it was freed\n", stderr);
    abort();
  }
  comm->is_stopped = true;
  gpu::announce_change();
}

void change(std::function<void()> how) {
  gpu::Lock lock(gpu::mutex);
  how();
  gpu::announce_change();
}

}  // namespace

extern "C" {

// For the cases. Communicators are numbered in the order in which they were started.
void delay_peers(bool are_late) { change([=] { peers_are_late = are_late; }); }
void kill_peer(int comm) { change([=] { comms.at(comm)->peer = Dead; }); }
void kill_peers_after_start(bool will_die) { peer_after_start = will_die ? Dead : Alive; }
void abort_peer(int comm) { change([=] { comms.at(comm)->peer = Aborted; }); }
void report_network_error(int comm) { change([=] { comms.at(comm)->error = RemoteError; }); }
int count_stalls() { return gpu::stalls; }
int count_transfers() { return transfers; }

int count_communicators() {
  gpu::Lock lock(gpu::mutex);
  int count = 0;
  for (Comm* comm : comms) count += !comm->is_freed;
  return count;
}

Result ncclGetUniqueId(UniqueId* id) { return *id = {}, Success; }
Result ncclCommCount(Comm* comm, int* size) { return *size = comm->size, Success; }
Result ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, Success; }

Result ncclCommInitRankConfig(Comm** comm, int size, UniqueId, int rank, Config* config) {
  return start(comm, size, rank, config);
}

Result ncclCommInitRankScalable(Comm** comm, int size, int rank, int, UniqueId*, Config* config) {
  return start(comm, size, rank, config);
}

Result ncclCommGetAsyncError(Comm* comm, Result* state) {
  gpu::Lock lock(gpu::mutex);
  if (!comm || comm->is_freed) return InvalidArgument;
  bool is_busy = (comm->is_starting && peers_are_late) || comm->is_connecting;
  *state = !is_busy ? comm->error : comm->is_stopped ? InternalError : InProgress;
  return Success;
}

Result ncclCommAbort(Comm* comm) {
  if (!comm) return Success;
  gpu::Lock lock(gpu::mutex);
  stop(comm);
  aborts.push_back(comm);
  return finish_group(lock);
}

Result ncclCommRevoke(Comm* comm, int) {
  if (!comm) return Success;
  gpu::Lock lock(gpu::mutex);
  stop(comm);
  gpu::drain(lock);
  return Success;
}

Result ncclCommFinalize(Comm*) {
  gpu::Lock lock(gpu::mutex);
  gpu::drain(lock);
  return Success;
}

Result ncclCommDestroy(Comm* comm) { return ncclCommFinalize(comm), ncclCommAbort(comm); }

Result ncclGroupStart() { return depth++, Success; }

Result ncclGroupEnd() {
  if (!depth) return InvalidUsage;
  depth--;
  gpu::Lock lock(gpu::mutex);
  return finish_group(lock);
}

Result ncclAllReduce(const int64_t* own, int64_t* sum, size_t count, int type, int, Comm* comm,
                     void* stream) {
  return submit({comm, stream, "all-reduce", [=] {
                   for (size_t i = 0; type == Int64 && i < count; i++) sum[i] = own[i] * comm->size;
                 }});
}

Result ncclAllGather(void*, void*, size_t, int, Comm* comm, void* stream) {
  return submit({comm, stream, "all-gather"});
}

Result ncclReduceScatter(void*, void*, size_t, int, int, Comm* comm, void* stream) {
  return submit({comm, stream, "reduce-scatter"});
}

Result ncclSend(void*, size_t, int, int peer, Comm* comm, void* stream) {
  return transfer("to ", peer, comm, stream);
}

Result ncclRecv(void*, size_t, int, int peer, Comm* comm, void* stream) {
  return transfer("from ", peer, comm, stream);
}

}  // extern "C"
