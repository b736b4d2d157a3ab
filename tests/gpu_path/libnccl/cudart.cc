// As much of libcudart as tensors, streams and events need. It runs none of PyTorch's kernels.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "gpu.h"

namespace {

template <class T, class V>
cudaError_t answer(T* place, V value) {
  *place = (T)value;
  return cudaSuccess;
}

gpu::Mark& mark_of(cudaEvent_t event) { return *reinterpret_cast<gpu::Mark*>(event); }

}  // namespace

extern "C" {

// PyTorch takes these two from the driver, as which this library is also found.
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) { return answer(is_active, 1); }
int cuCtxGetCurrent(void** context) { return answer(context, &gpu::mutex); }

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 9;
  properties->totalGlobalMem = 1ul << 30;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  return posix_memalign(memory, 512, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  if (memory) cudaDeviceSynchronize();
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  gpu::Lock lock(gpu::mutex);
  if (kind == cudaMemcpyHostToDevice) {
    std::string staged(static_cast<const char*>(from), size);
    gpu::enqueue(stream, [=] { return memcpy(to, staged.data(), size), true; });
  } else {
    gpu::enqueue(stream, [=] { return memmove(to, from, size), true; });
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  gpu::Lock lock(gpu::mutex);
  gpu::enqueue(stream, [=] { return memset(to, byte, size), true; });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) { return cudaMalloc(memory, size); }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  *attributes = {};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new char);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  gpu::Lock lock(gpu::mutex);
  gpu::enqueue(stream, nullptr, mark_of(event));
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  gpu::Lock lock(gpu::mutex);
  gpu::wait(lock, [last = gpu::streams[stream]] { return gpu::reached(last); });
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  gpu::Lock lock(gpu::mutex);
  gpu::drain(lock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new gpu::Mark);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  gpu::Lock lock(gpu::mutex);
  delete &mark_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  gpu::Lock lock(gpu::mutex);
  mark_of(event) = gpu::streams[stream];
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  gpu::Lock lock(gpu::mutex);
  return gpu::reached(mark_of(event)) ? cudaSuccess : cudaErrorNotReady;
}

}  // extern "C"
