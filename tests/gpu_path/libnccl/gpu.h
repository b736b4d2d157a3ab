// One GPU, as far as it decides who waits for whom. Its memory is the host's.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace gpu {

using Lock = std::unique_lock<std::mutex>;

struct Task;
using Mark = std::shared_ptr<Task>;  // a place in a stream; null is its start

struct Task {
  std::vector<Mark> after;
  std::function<bool()> attempt;  // false while it spins on a peer
  bool is_done = false;
};

// Never destroyed, as PyTorch's threads outlive static objects.
inline auto& mutex = *new std::mutex;
inline auto& changed = *new std::condition_variable;
inline auto& streams = *new std::map<void*, Mark>;
inline std::atomic<int> stalls;  // how often the CPU has had to wait

// All that follows is called with the mutex held.

inline bool reached(const Mark& mark) {
  if (!mark || mark->is_done) return true;
  for (auto& earlier : mark->after)
    if (!reached(earlier)) return false;
  if (mark->attempt && !mark->attempt()) return false;
  mark->after.clear();
  return mark->is_done = true;
}

inline void enqueue(void* stream, std::function<bool()> attempt, Mark also_after = nullptr) {
  auto& last = streams[stream];
  last = std::make_shared<Task>(Task{{last, also_after}, attempt});
  reached(last);
}

inline void wait(Lock& lock, std::function<bool()> is_over) {
  if (is_over()) return;
  stalls++;
  changed.wait(lock, is_over);
}

inline void drain(Lock& lock) {
  auto everything = std::make_shared<Task>();
  for (auto& [stream, last] : streams) everything->after.push_back(last);
  wait(lock, [&] { return reached(everything); });
}

inline void announce_change() {
  for (auto& [stream, last] : streams) reached(last);
  changed.notify_all();
}

}  // namespace gpu
