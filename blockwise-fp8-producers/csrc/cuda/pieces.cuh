// A thread's 16 elements of a group: loading, converting and storing them.
//
// They are two runs of 8, half a group apart, so that each instruction of a team covers whole sectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../formulas.h"
#include "plan.h"

namespace fp8 {

constexpr int kRunGap = kGroup / 2;

using Values = float[kPiece];

struct Piece {
  uint32_t pairs[kPiece / 2];
};

// Volatile, so that it stays after `wait_for_earlier_kernels`. It has no cache hint: with L1::no_allocate, large inputs
// took 4% longer on an H100, and the others changed nothing.
__device__ __forceinline__ void load_words(const char* address, uint32_t* w) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(address)
               : "memory");
}

__device__ __forceinline__ Piece load_piece(const char* row, size_t column) {
  Piece piece;
  FP8_EACH(run, 2) load_words(row + 2 * column + 2 * kRunGap * run, piece.pairs + 4 * run);
  return piece;
}

__device__ __forceinline__ void store_piece(char* row, size_t column, const Piece& piece) {
  FP8_EACH(run, 2) {
    const uint32_t* w = piece.pairs + 4 * run;
    *reinterpret_cast<uint4*>(row + 2 * column + 2 * kRunGap * run) = {w[0], w[1], w[2], w[3]};
  }
}

template <class Pair>
struct Format {
  static constexpr bool kFp16 = std::is_same_v<Pair, __half2>;

  template <int N>
  static __device__ __forceinline__ void unpack(const uint32_t* pairs, float (&x)[N]) {
    FP8_EACH(i, N / 2) {
      const float2 pair = kFp16 ? __half22float2(bits_as<__half2>(pairs[i]))
                                : float2{__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xffff0000)};
      x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
  }

  // The same by other instructions, or the compiler would keep these floats for a later `unpack`.
  static __device__ __forceinline__ void unpack_apart(const uint32_t* pairs, Values& x) {
    FP8_EACH(i, kPiece / 2) {
      if constexpr (kFp16) {
        const float2 swapped = __half22float2(bits_as<__half2>(__byte_perm(pairs[i], 0, 0x1032)));
        x[2 * i] = swapped.y, x[2 * i + 1] = swapped.x;
      } else {
        x[2 * i] = __uint_as_float(__byte_perm(pairs[i], 0, 0x1044));
        x[2 * i + 1] = __uint_as_float(__byte_perm(pairs[i], 0, 0x3244));
      }
    }
  }

  template <int N>
  static __device__ __forceinline__ void round(float (&x)[N]) {
    uint32_t pairs[N / 2];
    FP8_EACH(i, N / 2) {
      pairs[i] = kFp16 ? bits_as<uint32_t>(__floats2half2_rn(x[2 * i], x[2 * i + 1]))
                       : bits_as<uint32_t>(__floats2bfloat162_rn(x[2 * i], x[2 * i + 1]));
    }
    unpack(pairs, x);
  }

  static __device__ __forceinline__ void add(Piece& a, const Piece& b) {
    FP8_EACH(i, kPiece / 2) {
      a.pairs[i] = bits_as<uint32_t>(__hadd2(bits_as<Pair>(a.pairs[i]), bits_as<Pair>(b.pairs[i])));
    }
  }
};

// A piece of a weight or a bias, as it was stored. Loading and converting are apart so that other work can go between.
struct VectorPiece {
  uint32_t words[kPiece];

  __device__ __forceinline__ void load(Vector v, size_t column) {
    if (v.fp32) {
      FP8_EACH(i, 4) load_words(v.data + 4 * column + 4 * kRunGap * (i / 2) + 16 * (i % 2), words + 4 * i);
    } else {
      FP8_EACH(run, 2) load_words(v.data + 2 * column + 2 * kRunGap * run, words + 4 * run);
    }
  }

  template <class Half>
  __device__ __forceinline__ void unpack(Vector v, Values& x) const {
    if (v.fp32) {
      FP8_EACH(i, kPiece) x[i] = __uint_as_float(words[i]);
    } else {
      Half::unpack(words, x);
    }
  }
};

// Both steps under one branch, which needs no registers for the type that is not there.
template <class Half>
__device__ __forceinline__ void load_vector(Vector v, size_t column, Values& x) {
  const auto fetch = [&](bool fp32) {
    VectorPiece piece;
    piece.load({v.data, fp32}, column);
    piece.unpack<Half>({v.data, fp32}, x);
  };
  v.fp32 ? fetch(true) : fetch(false);
}

__device__ __forceinline__ uint32_t four_codes(const float* x) {
#if __CUDA_ARCH__ >= 890
  uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
#else
  return to_e4m3(x[0]) | to_e4m3(x[1]) << 8 | to_e4m3(x[2]) << 16 | to_e4m3(x[3]) << 24;
#endif
}

__device__ __forceinline__ void store_codes(char* row, size_t column, const Values& x) {
  FP8_EACH(run, 2) {
    *reinterpret_cast<uint2*>(row + column + kRunGap * run) = {four_codes(x + kRun * run),
                                                               four_codes(x + kRun * run + 4)};
  }
}

}  // namespace fp8
