// The ring of stages in shared memory. Each warp walks round it with a `Ring` of its own.
#pragma once

#include "ptx.cuh"
#include "shape.h"

namespace fp8::hopper {

__device__ inline uint32_t shared_start() {
  extern __shared__ __align__(1024) char memory[];  // A swizzled tile starts at a multiple of 8 rows.
  return __cvta_generic_to_shared(memory);
}

class Ring {
 public:
  __device__ Ring(const Tiling& tiling, const Room& room) : tiling_(tiling), room_(room) {}

  __device__ void init() const {
    // The warp that loads tiles arrives once, each thread that loads scales once, and one of those a second time.
    constexpr uint32_t kWriters = 1 + kWarp + 1;
    const uint32_t readers = kConsumerWarps * (tiling_.paired ? 2 : 1);
    for (int stage = 0; stage < tiling_.stages; ++stage) {
      init_barrier(barrier(2 * stage), kWriters);
      init_barrier(barrier(2 * stage + 1), readers);
    }
    init_barrier(merged(), 1);
    publish_barriers();
  }

  __device__ uint32_t codes() const { return shared_start() + room_.tiles + stage_ * room_.tile_bytes; }
  __device__ uint32_t weight(int part) const { return codes() + tiling_.tile_rows * kGroup + part * kPartBytes; }
  __device__ uint32_t weight_scale(int part) const { return scales() + 4 * part; }
  __device__ uint32_t row_scale(int row) const { return scales() + 16 + 4 * row; }
  __device__ uint32_t full() const { return barrier(2 * stage_); }
  __device__ uint32_t merged() const { return barrier(2 * tiling_.stages); }

  // A writer waits until the readers have left the stage. In the first lap it passes at once.
  __device__ void claim() const { wait(empty(), lap_ ^ 1); }

  // A reader waits until the stage is full.
  __device__ void take() const { wait(full(), lap_); }

  // A warp leaves the stage. Paired blocks write into each other's stages, so it tells both.
  __device__ void release() const {
    __syncwarp();
    arrive_if(!tiling_.paired && lane() == 0, empty());
    arrive_in_block_if(tiling_.paired && lane() < 2, empty(), lane() % 2);
  }

  __device__ void advance() {
    const bool wraps = ++stage_ == tiling_.stages;
    stage_ = wraps ? 0 : stage_;
    lap_ ^= wraps;
  }

  __device__ Ring next() const {
    Ring ring = *this;
    ring.advance();
    return ring;
  }

 private:
  __device__ uint32_t scales() const { return shared_start() + room_.scales + stage_ * room_.scale_bytes; }
  __device__ uint32_t barrier(int index) const { return shared_start() + room_.barriers + 8 * index; }
  __device__ uint32_t empty() const { return barrier(2 * stage_ + 1); }

  const Tiling& tiling_;
  const Room& room_;
  int stage_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace fp8::hopper
