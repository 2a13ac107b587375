// Decoding's integer dot products, straight from stored blocks. A type's decoder turns a chunk of a
// strip into bytes and scales, and one product serves every type.
#include <utility>

#include "block_types.h"
#include "codes.h"

namespace nt::codes {
namespace {

using namespace block_types;

constexpr unsigned kChunkGroups = 8, kChunkWeights = kChunkGroups * kGroup;

// A weight is scale * byte + offset. Each half of a group may have its own two.
struct Chunk {
  Vec words[kChunkGroups][kGroupWords], scales[kChunkGroups][2], offsets[kChunkGroups][2];
};

struct AcrossRows {
  const Vec* words;  // of the chunk
  unsigned start;    // the block's first byte

  NT_INLINE Words from(unsigned at) const { return Words{words[(start + at) / 4]} >> (start + at) % 4 * 8; }

  NT_INLINE Words bytes(unsigned at) const {
    const unsigned skipped = (start + at) % 4;
    return skipped ? from(at) + (Words{words[(start + at) / 4 + 1]} << (32 - 8 * skipped)) : from(at);
  }

  NT_INLINE Words byte(unsigned at) const { return (start + at) % 4 == 3 ? from(at) : from(at) & 255; }
  NT_INLINE Vec half(unsigned at) const { return halves_to_floats(from(at).raw); }
  NT_INLINE Vec single(unsigned at) const { return bytes(at).raw; }

  NT_INLINE Words bits(unsigned at, unsigned first) const {
    const Words four = from(at + first / 8) >> first % 8 & 15;
    return Words{multiply_words(four.raw, splat_word(0x00204081))} & kEachByte;
  }
};

template <class Type>
constexpr unsigned kChunkBytes = kChunkWeights / Type::kWeights * Type::kBytes;

template <class Type, unsigned Group>
NT_INLINE void unpack_group(const Vec* stored, const uint8_t* later, Chunk& chunk) {
  constexpr unsigned share = kChunkBytes<Type> * kLanes / kChunkGroups, first = Group * kGroup % Type::kWeights;
  NT_UNROLL for (unsigned offset = 0; offset < share; offset += 64) NT_PREFETCH_FAR(later + Group * share + offset);
  const AcrossRows b{stored, unsigned{Group * kGroup / Type::kWeights * Type::kBytes}};
  constexpr bool halved = Type::kIsWide && kLevels < 127, made_signed = Type::kIsWide && !kOffset;
  constexpr float zero = Type::kZero - (halved ? 0.5f : made_signed ? 128 : 0);
  NT_UNROLL for (unsigned word = 0; word < kGroupWords; ++word) {
    const Words codes = Type::codes(b, first + 4 * word);
    chunk.words[Group][word] = (halved ? codes >> 1 & 127 * kEachByte : made_signed ? codes ^ 128 * kEachByte : codes).raw;
  }
  NT_UNROLL for (unsigned half = 0; half < kGroup / Type::kGroup; ++half) {
    const Vec scale = Type::scale(b, first / Type::kGroup + half);
    Vec offset = splat(-zero) * scale;
    if constexpr (Type::kHasOffset) {
      const Vec own = Type::offset(b, first / Type::kGroup + half);
      offset = zero == 0 ? own : own + offset;
    }
    chunk.scales[Group][half] = halved ? scale + scale : scale;
    chunk.offsets[Group][half] = offset;
  }
}

template <class Type, unsigned... Groups>
NT_INLINE void unpack_groups(const Vec* stored, Index groups, const uint8_t* later, Chunk& chunk,
                             std::integer_sequence<unsigned, Groups...>) {
  (void)((Groups < groups && (unpack_group<Type, Groups>(stored, later, chunk), true)) && ...);
}

// As many bytes from `later` on are fetched meanwhile.
template <class Type>
void unpack(const uint8_t* bytes, Index stride, Index groups, const uint8_t* later, Chunk& chunk) {
  constexpr unsigned vectors = ceil_div(kChunkBytes<Type>, sizeof(Vec));
  Vec stored[vectors * kLanes];
  NT_UNROLL for (unsigned part = 0; part < vectors; ++part) {
    Vec v[kLanes];
    NT_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = load_words(bytes + i * stride + part * sizeof(Vec));
    transpose(v);
    NT_UNROLL for (int i = 0; i < kLanes; ++i) stored[part * kLanes + i] = v[i];
  }
  unpack_groups<Type>(stored, groups, later, chunk, std::make_integer_sequence<unsigned, kChunkGroups>{});
}

template <int Parts, int Strips, int Rows>
void multiply_tile(const Chunk* chunks, Index groups, const float* pieces, Totals* totals) {
  Vec own[Rows][Strips];
  NT_UNROLL for (int r = 0; r < Rows; ++r) {
    NT_UNROLL for (int s = 0; s < Strips; ++s) own[r][s] = totals[r][s];
  }
  for (Index group = 0; group < groups; ++group) {
    NT_UNROLL for (int part = 0; part < Parts; ++part) {
      Vec sums[Rows][Strips];
      NT_UNROLL for (int r = 0; r < Rows; ++r) {
        NT_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = splat(0);
      }
      NT_UNROLL for (int word = part * kGroupWords / Parts; word < (part + 1) * kGroupWords / Parts; ++word) {
        NT_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec bytes = splat(pieces[r * kPieceSize + word * kLanes + group]);
          NT_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = dot_word(chunks[s].words[group][word], bytes, sums[r][s]);
        }
      }
      NT_UNROLL for (int r = 0; r < Rows; ++r) {
        const float* const input = pieces + r * kPieceSize + group;
        const Vec scale = splat(input[kScales]), sum = splat(input[kSums + (Parts - 1 + part) * kLanes]);
        NT_UNROLL for (int s = 0; s < Strips; ++s) {
          const Vec both = fma(words_to_floats(sums[r][s]), chunks[s].scales[group][part], chunks[s].offsets[group][part] * sum);
          own[r][s] = fma(both, scale, own[r][s]);
        }
      }
    }
  }
  NT_UNROLL for (int r = 0; r < Rows; ++r) {
    NT_UNROLL for (int s = 0; s < Strips; ++s) totals[r][s] = own[r][s];
  }
}

template <int Parts, int Strips, int Rows = kRowsAtOnce / 2>
void multiply_chunk(const Chunk* chunks, Index groups, const float* pieces, Index rows, Totals* totals) {
  for (; rows >= Rows; rows -= Rows, pieces += Rows * kPieceSize, totals += Rows) {
    multiply_tile<Parts, Strips, Rows>(chunks, groups, pieces, totals);
  }
  if constexpr (Rows > 1) multiply_chunk<Parts, Strips, Rows / 2>(chunks, groups, pieces, rows, totals);
}

}  // namespace

void multiply_blocks(const Codes& codes, Index strip, Index strips, const float* pieces, Index rows, Totals* totals) {
  decltype(&unpack<Q4_0>) unpack_chunk = nullptr;
  decltype(&multiply_chunk<1, 1>) multiply = nullptr;
  Index stride = 0, chunk_bytes = 0;
  with_block_type(codes.block_type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (!Type::kIsFloat) {
      constexpr int parts = kGroup / Type::kGroup;
      unpack_chunk = unpack<Type>;
      multiply = strips == 1 ? multiply_chunk<parts, 1> : multiply_chunk<parts, kStripsAtOnce>;
      stride = codes.cols / Type::kWeights * Type::kBytes;
      chunk_bytes = kChunkBytes<Type>;
    }
  });
  const Index reach = (ceil_div(codes.cols, kChunkWeights) - 1) * chunk_bytes + round_up(chunk_bytes, sizeof(Vec));
  const uint8_t* bytes[kStripsAtOnce];
  for (Index s = 0; s < strips; ++s) bytes[s] = readable_strip(codes, strip + s, stride, reach, s);
  std::fill_n(*totals, rows * kStripsAtOnce, splat(0));
  Chunk chunks[kStripsAtOnce];
  for (Index first = 0, at = 0, all = codes.cols / kGroup; first < all; first += kChunkGroups, at += chunk_bytes) {
    const Index groups = std::min<Index>(kChunkGroups, all - first);
    for (Index s = 0; s < strips; ++s) {
      unpack_chunk(bytes[s] + at, stride, groups, bytes[s] + (strips * stride + at) * kLanes, chunks[s]);
    }
    multiply(chunks, groups, pieces + first / kLanes * rows * kPieceSize + first % kLanes, rows, totals);
  }
}

}  // namespace nt::codes
