// The sizes that the launch and the kernel agree on.
#pragma once

#include <cuda.h>

#include "../product.h"

namespace fp8::hopper {

constexpr int kWarp = 32;
constexpr int kWarpgroup = 128;
constexpr int kGroup = 128;  // So many elements of a row share a scale, and so many rows of the weight make a part.
constexpr int kPartBytes = kGroup * kGroup;
constexpr int kConsumerRows = 64;
constexpr int kWarpRows = 16;
constexpr int kRuns = kGroup / 8;  // A run is 8 columns of the result.
constexpr int kBoxColumns = 64;    // A warp's rows of one part of the result leave in two boxes.
constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;

// A block has a warpgroup that loads, and one consumer for each 64 rows of its tile.
constexpr int consumers_of(const Tiling& tiling) { return tiling.tile_rows > kConsumerRows ? 2 : 1; }
constexpr int threads_for(int consumers) { return (1 + consumers) * kWarpgroup; }
constexpr int cluster_of(const Tiling& tiling) { return tiling.paired ? 2 : tiling.splits; }

// What is fixed when a kernel is compiled. Templates call it `K`.
template <int kConsumerCount, int kPartCount, bool kDense, typename OutType, int kRegs = 0>
struct Build {
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kParts = kPartCount;
  static constexpr bool kIsDense = kDense;
  static constexpr int kStyle = kRegs;
  using Out = OutType;
};

struct Maps {
  CUtensorMap codes;
  CUtensorMap weight;
  CUtensorMap out;  // Only a tiling with staged parts has this.
};

// Where things are in a block's shared memory, in bytes. The staged parts of the result come first.
struct Room {
  uint32_t tiles;  // Each stage has one group of the tile's rows, and then of each part of the weight.
  uint32_t tile_bytes;
  uint32_t scales;  // Each stage has a word for each part, in 16 bytes, and then one for each row.
  uint32_t scale_bytes;
  uint32_t barriers;  // Each stage has two, and the last one is for merging splits.
  uint32_t end;

  constexpr explicit Room(const Tiling& tiling)
      : tiles(tiling.staged_parts * consumers_of(tiling) * kPartBytes),
        tile_bytes(tiling.tile_rows * kGroup + tiling.parts * kPartBytes),
        scales(tiles + tiling.stages * tile_bytes),
        scale_bytes(16 + 4 * kConsumerRows * consumers_of(tiling)),
        barriers(scales + tiling.stages * scale_bytes),
        end(barriers + 16 * tiling.stages + 8) {}
};

}  // namespace fp8::hopper
