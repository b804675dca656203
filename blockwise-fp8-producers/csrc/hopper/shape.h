// The sizes that the launch and the kernel agree on.
#pragma once

#include <cuda.h>

#include "../product.h"
#include "../sizes.h"

namespace fp8::hopper {

constexpr int kWarpgroupWarps = 4;
constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
constexpr int kThreads = (kConsumerWarps + kWarpgroupWarps) * kWarp;

// A part is as many rows of the weight as a group has elements.
constexpr int kPartBytes = kGroup * kGroup;
constexpr int kWarpRows = 16;
constexpr int kConsumerRows = kWarpgroupWarps * kWarpRows;

// A warp stages its results in boxes of this many 16-bit columns, which take its buffers in turn.
constexpr int kBoxColumns = 64;
constexpr int kBoxBytes = kWarpRows * kBoxColumns * 2;
constexpr int kWarpBoxes = 2;

// Merging splits takes at most this much of the stages' memory.
constexpr uint32_t kMergeBytes = 65536;

// A flat tile has up to 64 rows, and its two consumers share out the columns. In a tall one they share out the rows.
constexpr bool is_flat(const Tiling& tiling) { return tiling.tile_rows <= kConsumerRows; }
constexpr int cluster_of(const Tiling& tiling) { return tiling.paired ? 2 : tiling.splits; }

// What is fixed when a kernel is compiled. Templates call it `B`.
template <bool kFlat, int kPartCount, bool kDense, typename OutType>
struct Build {
  static constexpr bool kIsFlat = kFlat;
  static constexpr int kParts = kPartCount;
  static constexpr bool kIsDense = kDense;
  using Out = OutType;

  static constexpr int kRows = kFlat ? kConsumerRows : 2 * kConsumerRows;
  static constexpr int kWidth = kFlat ? kGroup / 2 : kGroup;  // A consumer has this many columns of each part.
  static constexpr int kBlocksPerSm = kFlat ? 2 : 1;
};

struct Maps {
  CUtensorMap codes;
  CUtensorMap weight;
  CUtensorMap out;  // It is set only if the tiling stages its results.
};

// Where things are in a block's shared memory, in bytes. The buffers for staged results come first.
struct Room {
  uint32_t tiles;  // Each stage has one group of the tile's rows, and then of each part of the weight.
  uint32_t tile_bytes;
  uint32_t scales;  // Each stage has a word for each part, in 16 bytes, and then one for each row.
  uint32_t scale_bytes;
  uint32_t barriers;  // Each stage has two, and the last one is for merging splits.
  uint32_t end;

  constexpr explicit Room(const Tiling& tiling)
      : tiles(tiling.staged ? kConsumerWarps * kWarpBoxes * kBoxBytes : 0),
        tile_bytes(tiling.tile_rows * kGroup + tiling.parts * kPartBytes),
        scales(tiles + tiling.stages * tile_bytes),
        scale_bytes(16 + 4 * kConsumerRows * (is_flat(tiling) ? 1 : 2)),
        barriers(scales + tiling.stages * scale_bytes),
        end(barriers + 16 * tiling.stages + 8) {}
};

}  // namespace fp8::hopper
