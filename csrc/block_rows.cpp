// A run of one row of blocks as floats, which is all that the products of training need.
#include "block_types.h"
#include "rows.h"

namespace nt {
namespace {

using namespace block_types;

constexpr unsigned kAtOnce = 32;  // weights

struct AlongRow {
  const uint8_t* block;

  template <class T>
  NT_INLINE T read(unsigned at) const {
    T value;
    std::memcpy(&value, block + at, sizeof value);
    return value;
  }

  NT_INLINE Words bytes(unsigned at) const { return {bytes_to_words(block + at)}; }
  NT_INLINE uint32_t byte(unsigned at) const { return block[at]; }
  NT_INLINE Vec half(unsigned at) const { return halves_to_floats(splat_word(read<uint16_t>(at))); }
  NT_INLINE Vec single(unsigned at) const { return splat(read<float>(at)); }

  NT_INLINE Words bits(unsigned at, unsigned from) const {
    alignas(64) static constexpr auto to_top = [] {
      std::array<uint32_t, 16> factors{};
      for (int lane = 0; lane < 16; ++lane) factors[lane] = 1u << (31 - lane);
      return factors;
    }();
    const Vec word = splat_word(read<uint32_t>(at) >> from);
    return Words{multiply_words(word, load(reinterpret_cast<const float*>(to_top.data())))} >> 31;
  }
};

template <class Type, class T>
NT_INLINE void decode_some(const uint8_t* row, size_t col, T* out) {
  const AlongRow b{row + col / Type::kWeights * Type::kBytes};
  const unsigned first = col % Type::kWeights / kAtOnce * kAtOnce;
  NT_UNROLL for (unsigned start = 0; start < kAtOnce; start += Type::kGroup) {
    const unsigned group = (first + start) / Type::kGroup;
    Vec scale = Type::scale(b, group), offset = splat(0);
    if constexpr (Type::kHasOffset) offset = Type::offset(b, group);
    NT_UNROLL for (unsigned i = start; i < start + Type::kGroup; i += kLanes) {
      if constexpr (Type::kIsFloat) {
        store(out + i, Type::level(b, first + i) * scale);
      } else {
        const Vec level = to_float(Type::codes(b, first + i) & 255);
        store(out + i, Type::kHasOffset ? fma(level, scale, offset) : (level - splat(Type::kZero)) * scale);
      }
    }
  }
}

template <class Type, class T>
void decode_run(const uint8_t* row, Index col, Index count, T* out) {
  for (const Index end = col + count; col < end;) {
    const Index skipped = col % kAtOnce, taken = std::min<Index>(kAtOnce - skipped, end - col);
    T spare[kAtOnce];
    decode_some<Type>(row, col, taken == kAtOnce ? out : spare);
    if (taken < kAtOnce) std::memcpy(out, spare + skipped, taken * sizeof(T));
    col += taken;
    out += taken;
  }
}

}  // namespace

template <class T>
void decode_blocks(const Matrix& m, Index row, Index col, Index count, T* out) {
  with_block_type(m.block_type, [&](auto type) {
    decode_run<decltype(type)>(static_cast<const uint8_t*>(m.data) + block_offset(m, row * m.stride), col, count, out);
  });
}

template void decode_blocks(const Matrix&, Index, Index, Index, float*);
template void decode_blocks(const Matrix&, Index, Index, Index, BF16*);
template void decode_blocks(const Matrix&, Index, Index, Index, F16*);

}  // namespace nt
