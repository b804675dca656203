// Moving 16 bytes with one instruction, which is the most that a thread can.
#pragma once

#include <climits>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace lab::cuda {

template <class T>
struct Pack {
  static constexpr int kSize = 16 / sizeof(T);
  uint4 bits;  // An array of T would take a whole register for each 16-bit element.

  // `i` must be known at compile time, because registers cannot be indexed. So loops over packs are unrolled.
  __device__ T get(int i) const {
    T elements[kSize];
    memcpy(elements, &bits, sizeof bits);
    return elements[i];
  }

  // The pack of element(0), element(1) and so on.
  template <class Function>
  __device__ static Pack of(Function element) {
    T elements[kSize];
    for (int i = 0; i < kSize; ++i) elements[i] = T(element(i));
    Pack pack;
    memcpy(&pack.bits, elements, sizeof pack.bits);
    return pack;
  }
};

// The elements of an array from `origin` on, which may lie before its start. A pack that is misaligned or crosses an
// end of the array goes element by element. Offsets are 32-bit, which takes half the registers and instructions.
template <class T>
class Window {
  using Element = std::remove_const_t<T>;
  static constexpr int kSize = Pack<Element>::kSize;

 public:
  __device__ Window(T* array, int64_t length, int64_t origin)
      : data_(array + origin), begin_(origin < 0 ? -origin : 0), end_(min(length - origin, int64_t(INT_MAX))) {}

  // `offset` is a multiple of the pack's size. Elements outside the array read as `fill`.
  __device__ Pack<Element> load(int offset, Element fill = Element()) const {
    if (is_whole(offset)) return {*reinterpret_cast<const uint4*>(data_ + offset)};
    return Pack<Element>::of([&](int i) { return has(offset + i) ? data_[offset + i] : fill; });
  }

  __device__ void store(int offset, Pack<Element> pack) const {
    if (is_whole(offset)) {
      __stwb(reinterpret_cast<uint4*>(data_ + offset), pack.bits);  // nvcc would split an assignment into four stores
    } else if (offset < end_) {
      for (int i = 0; i < kSize; ++i) {
        if (has(offset + i)) data_[offset + i] = pack.get(i);
      }
    }
  }

 private:
  __device__ bool has(int offset) const { return begin_ <= offset && offset < end_; }
  __device__ bool is_whole(int offset) const {
    return reinterpret_cast<uintptr_t>(data_) % 16 == 0 && begin_ <= offset && offset + kSize <= end_;
  }

  T* data_;
  int begin_, end_;
};

}  // namespace lab::cuda
