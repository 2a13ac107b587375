// What decoding's integer dot products share. A strip is kLanes rows of weights, one in each lane. A
// group is 32 columns: eight words of four bytes.
#pragma once
#include <vector>

#include "rows.h"

namespace nt::codes {

constexpr Index kGroup = 32, kGroupWords = 8, kGroupSize = kGroupWords * kLanes;  // the last, of a strip
// A piece of an input row has a group in each lane: its words, what cancels the weights' offset, its
// scale, and the sums of its values: of all, of the first half and of the second.
constexpr Index kPiece = kLanes * kGroup, kStarts = kGroupSize, kScales = kStarts + kLanes, kSums = kScales + kLanes;
constexpr Index kPieceSize = kSums + 3 * kLanes;
constexpr int kRowsAtOnce = kLanes / 2, kStripsAtOnce = 2;

using Totals = Vec[kStripsAtOnce];  // of one input row

#ifdef NT_SHORT_SUMS
constexpr int kLevels = 63, kOffset = 64;  // so that two products fit 16 bits

NT_INLINE Vec dot_word(Vec weights, Vec inputs, Vec sum) {
  return add_words(sum, widen_shorts(byte_pairs(weights, inputs)));
}
#else
constexpr int kLevels = 127, kOffset = kWeightOffset;

NT_INLINE Vec dot_word(Vec weights, Vec inputs, Vec sum) { return dot_bytes(weights, inputs, sum); }
#endif

NT_INLINE Vec load_words(const uint8_t* bytes) { return load(reinterpret_cast<const float*>(bytes)); }

// A strip's stored rows, from each of which `reach` bytes may be read. That runs on into the next row,
// and the last strip may have neither such a row nor all its own, so it is copied.
inline const uint8_t* readable_strip(const Codes& codes, Index strip, Index stride, Index reach, int slot = 0) {
  const uint8_t* const bytes = static_cast<const uint8_t*>(codes.data) + strip * kLanes * stride;
  const Index stored = (codes.rows - strip * kLanes) * stride, read = (kLanes - 1) * stride + reach;
  if (stored >= read) return bytes;
  thread_local std::vector<uint8_t> copies[kStripsAtOnce];
  copies[slot].assign(bytes, bytes + stored);
  copies[slot].resize(read);
  return copies[slot].data();
}

// For weights in blocks: block_codes.cpp.
void multiply_blocks(const Codes& codes, Index strip, Index strips, const float* pieces, Index rows, Totals* totals);

}  // namespace nt::codes
