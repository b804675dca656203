// A blockwise FP8 matrix product for the Hopper kernel. _gpu/hopper/ checks and plans it, and fills in these records.
#pragma once

#include <cstdint>

namespace fp8::hopper {

// These two have the numbers that _gpu/hopper/launch.py gives them.
enum class Type : int32_t { kFloat, kBFloat16, kHalf, kE4m3, kE8m0, kInt32, kInt64 };
enum class Grouping : int32_t { kDense, kCounts, kOffsets };

// A tensor of `[expert, row, column]`. A vector has only columns. The strides count bytes.
struct Operand {
  char* data;
  int64_t expert_stride;
  int64_t row_stride;
  int64_t column_stride;
  Type type;
};

// How the product is spread over the GPU. `Tiling` in _gpu/hopper/plan.py explains the fields.
struct Tiling {
  int32_t tile_rows;
  int32_t parts;
  int32_t splits;
  int32_t paired;
  int32_t stages;
  int32_t staged;
  int32_t band;
  int32_t prefetched_groups;
  int32_t evicts_weight;
  int32_t signals_early;
};

struct Product {
  Operand codes;
  Operand scales;  // These are fp32, or int32 words of four e8m0 bytes.
  Operand weight_codes;
  Operand weight_scales;
  Operand vector;  // This is the counts, the offsets, or a dense product's bias, whose data may be null.
  Operand out;     // It is contiguous, and its rows are multiples of 16 bytes.
  Grouping grouping;
  int32_t experts;
  int32_t rows;  // With counts, this is the capacity of one expert.
  int32_t columns;
  int32_t groups;
  Tiling tiling;
};

// The next three functions act on the current GPU.
bool has_kernel();

// Readies the product's kernel. Returns how many of its blocks the GPU holds at once.
int load_kernel(const Product& product);

void run(const Product& product, int blocks, void* stream);

}  // namespace fp8::hopper
