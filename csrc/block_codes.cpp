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
struct Group {
  Vec words[kGroupWords], scales[2], offsets[2];
};

using Chunk = Group[kChunkGroups];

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

template <class Type, unsigned Place>
NT_INLINE Group unpack_group(const Vec* stored, const uint8_t* later) {
  constexpr unsigned share = kChunkBytes<Type> * kLanes / kChunkGroups, first = Place * kGroup % Type::kWeights;
  NT_UNROLL for (unsigned offset = 0; offset < share; offset += 64) NT_PREFETCH_FAR(later + Place * share + offset);
  const AcrossRows b{stored, unsigned{Place * kGroup / Type::kWeights * Type::kBytes}};
  constexpr bool halved = Type::kIsWide && kLevels < 127, made_signed = Type::kIsWide && !kOffset;
  constexpr float zero = Type::kZero - (halved ? 0.5f : made_signed ? 128 : 0);
  Group group;
  NT_UNROLL for (unsigned word = 0; word < kGroupWords; ++word) {
    const Words codes = Type::codes(b, first + 4 * word);
    group.words[word] = (halved ? codes >> 1 & 127 * kEachByte : made_signed ? codes ^ 128 * kEachByte : codes).raw;
  }
  NT_UNROLL for (unsigned half = 0; half < kGroup / Type::kGroup; ++half) {
    const Vec scale = Type::scale(b, first / Type::kGroup + half);
    Vec offset = splat(-zero) * scale;
    if constexpr (Type::kHasOffset) {
      const Vec own = Type::offset(b, first / Type::kGroup + half);
      offset = zero == 0 ? own : own + offset;
    }
    group.scales[half] = halved ? scale + scale : scale;
    group.offsets[half] = offset;
  }
  return group;
}

NT_INLINE Vec add_part(Vec sum, Vec scale, Vec offset, const float* input, Index sum_line, Vec total) {
  return fma(fma(words_to_floats(sum), scale, offset * splat(input[kSums + sum_line * kLanes])), splat(input[kScales]), total);
}

// For several rows of input, a chunk keeps the group.
template <class Type, unsigned Place>
NT_INLINE void take_group(const Group& group, const float*, Chunk& chunk) {
  NT_UNROLL for (int word = 0; word < kGroupWords; ++word) chunk[Place].words[word] = group.words[word];
  NT_UNROLL for (unsigned part = 0; part < kGroup / Type::kGroup; ++part) {
    chunk[Place].scales[part] = group.scales[part];
    chunk[Place].offsets[part] = group.offsets[part];
  }
}

// For one row, it goes straight into the total.
template <class Type, unsigned Place>
NT_INLINE void take_group(const Group& group, const float* input, Vec& total) {
  constexpr int parts = kGroup / Type::kGroup;
  NT_UNROLL for (int part = 0; part < parts; ++part) {
    Vec sum = splat(0);
    NT_UNROLL for (int word = part * kGroupWords / parts; word < (part + 1) * kGroupWords / parts; ++word) {
      sum = dot_word(group.words[word], splat(input[word * kLanes + Place]), sum);
    }
    total = add_part(sum, group.scales[part], group.offsets[part], input + Place, parts - 1 + part, total);
  }
}

// A strip's rows. As many bytes from `later` on are fetched meanwhile.
struct Stored {
  const uint8_t *bytes, *later;
  Index stride, groups;
};

NT_INLINE const float* input_of(const float* pieces, Index rows, size_t chunk) {
  return pieces + chunk * kChunkGroups / kLanes * rows * kPieceSize + chunk * kChunkGroups % kLanes;
}

template <class Type, class Out, unsigned... Places>
NT_INLINE void take_chunk(const Stored& from, Index chunk, const float* input, Out& out, std::integer_sequence<unsigned, Places...>) {
  constexpr unsigned vectors = ceil_div(kChunkBytes<Type>, sizeof(Vec));
  const uint8_t *const bytes = from.bytes + chunk * kChunkBytes<Type>, *const later = from.later + chunk * kChunkBytes<Type> * kLanes;
  Vec stored[vectors * kLanes];
  NT_UNROLL for (unsigned part = 0; part < vectors; ++part) {
    Vec v[kLanes];
    NT_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = load_words(bytes + i * from.stride + part * sizeof(Vec));
    transpose(v);
    NT_UNROLL for (int i = 0; i < kLanes; ++i) stored[part * kLanes + i] = v[i];
  }
  // Types with whole chunks test this too. With no branch, GCC issues all the prefetches at once, and they stall.
  const Index groups = from.groups - chunk * kChunkGroups;
  (void)((Places < groups && (take_group<Type, Places>(unpack_group<Type, Places>(stored, later), input, out), true)) && ...);
}

template <class Type>
void unpack(const Stored& from, Index chunk, Chunk& out) {
  take_chunk<Type>(from, chunk, nullptr, out, std::make_integer_sequence<unsigned, kChunkGroups>{});
}

template <class Type>
void multiply_one_row(Stored from, const float* pieces, Vec& total) {
  Vec own = splat(0);
  for (Index chunk = 0; chunk * kChunkGroups < from.groups; ++chunk) {
    take_chunk<Type>(from, chunk, input_of(pieces, 1, chunk), own, std::make_integer_sequence<unsigned, kChunkGroups>{});
  }
  total = own;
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
          NT_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = dot_word(chunks[s][group].words[word], bytes, sums[r][s]);
        }
      }
      NT_UNROLL for (int r = 0; r < Rows; ++r) {
        NT_UNROLL for (int s = 0; s < Strips; ++s) {
          const Group& each = chunks[s][group];
          own[r][s] = add_part(sums[r][s], each.scales[part], each.offsets[part], pieces + r * kPieceSize + group,
                               Parts - 1 + part, own[r][s]);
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
  decltype(&multiply_one_row<Q4_0>) one_row = nullptr;
  decltype(&multiply_chunk<1, 1>) multiply = nullptr;
  Index stride = 0, chunk_bytes = 0;
  with_block_type(codes.block_type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (!Type::kIsFloat) {
      constexpr int parts = kGroup / Type::kGroup;
      unpack_chunk = unpack<Type>;
      one_row = multiply_one_row<Type>;
      multiply = strips == 1 ? multiply_chunk<parts, 1> : multiply_chunk<parts, kStripsAtOnce>;
      stride = codes.cols / Type::kWeights * Type::kBytes;
      chunk_bytes = kChunkBytes<Type>;
    }
  });
  const Index reach = (ceil_div(codes.cols, kChunkWeights) - 1) * chunk_bytes + round_up(chunk_bytes, sizeof(Vec));
  const Index groups = codes.cols / kGroup, strips_ahead = rows == 1 ? 1 : strips;
  Stored stored[kStripsAtOnce];
  for (Index s = 0; s < strips; ++s) {
    const uint8_t* const bytes = readable_strip(codes, strip + s, stride, reach, s);
    stored[s] = {bytes, bytes + strips_ahead * stride * kLanes, stride, groups};
    if (rows == 1) one_row(stored[s], pieces, totals[0][s]);
  }
  if (rows == 1) return;
  std::fill_n(*totals, rows * kStripsAtOnce, splat(0));
  Chunk chunks[kStripsAtOnce];
  for (Index chunk = 0; chunk * kChunkGroups < groups; ++chunk) {
    for (Index s = 0; s < strips; ++s) unpack_chunk(stored[s], chunk, chunks[s]);
    multiply(chunks, std::min<Index>(kChunkGroups, groups - chunk * kChunkGroups), input_of(pieces, rows, chunk), rows, totals);
  }
}

}  // namespace nt::codes
