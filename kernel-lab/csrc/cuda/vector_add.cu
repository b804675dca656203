// out = x + y. Neighbouring threads take neighbouring packs, so a warp moves 512 consecutive bytes at a time.
#include "launch.cuh"
#include "pack.cuh"

namespace lab::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void vector_add_kernel(const T* x, const T* y, T* out, int64_t length) {
  const int64_t first = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * Pack<T>::kSize;
  const Pack<T> a = Window(x, length, first).load(0), b = Window(y, length, first).load(0);
  Window(out, length, first).store(0, Pack<T>::of([&](int i) { return float(a.get(i)) + float(b.get(i)); }));
}

}  // namespace

void vector_add(Dtype dtype, const void* x, const void* y, void* out, int64_t length, void* stream) {
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t blocks = ceil_div(length, kThreads * Pack<T>::kSize);
    vector_add_kernel<<<blocks, kThreads, 0, cudaStream_t(stream)>>>(static_cast<const T*>(x), static_cast<const T*>(y),
                                                                     static_cast<T*>(out), length);
  });
  check(cudaGetLastError());
}

}  // namespace lab::cuda
