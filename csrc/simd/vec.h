// The vector type that every kernel is written against.
//
// An instruction set is one header that provides, on `Vec` (kLanes floats):
//   kTileRows, kTileVecs    the matmul's register tile
//   splat + - * / fma abs round times_power_of_two if_greater
//   max, min                NaN when the second argument is; when only the first is, either one
//   load, store             unaligned, converting from and to F16 and BF16 (load: int8 too)
//   Codebook::decode        kLanes nibbles, high one first, through a 16-entry table
//   ::decode_shuffled       the same values in any fixed order, if that is faster
//   ::look_up               the entries that kLanes words below 8 name
//   transpose               of kLanes vectors
//   add_words subtract_words multiply_words and_words xor_words shift_words shift_words_down words_to_floats
//                           on lanes that hold 32-bit integers
//   bytes_to_words          loads kLanes unsigned bytes as such lanes
//   halves_to_floats        the float16 in the low half of each
//   look_up_bytes           each byte's entry, from 0 to 15, in a table that repeats every 16 bytes
//   kByteTileRows, kByteTileStrips   the register tile of 8-bit products
// and for those products, either
//   dot_bytes               adds each lane's four products of a weight's byte and a signed one
//   kWeightOffset           128 if a weight's byte is unsigned, and otherwise 0
// or, where it defines NT_SHORT_SUMS, square_root and these on lanes of two 16-bit integers:
//   byte_pairs              the sum of its two products of an unsigned byte and a signed one
//   add_byte_pairs          the same, added to a third
//   negate_shorts, widen_shorts      the second adds a lane's two into 32 bits
//   kHeldStrips             how many of the tile's strips there are registers for
// With NT_BF16_DOT, it also has pair_bf16 and dot_bf16_pairs on lanes that hold two BF16 values.
#pragma once
#include <algorithm>
#include <cstring>

#include "../api.h"

#if defined(_MSC_VER) && !defined(__clang__)
#define NT_INLINE __forceinline
#define NT_UNROLL
#define NT_UNROLL_BY_4
#define NT_PREFETCH(address) ((void)(address))
#define NT_PREFETCH_FAR(address) ((void)(address))
#define NT_PREFETCH_TO_WRITE(address) ((void)(address))
#else
#ifndef NT_INLINE
#define NT_INLINE inline __attribute__((always_inline))
#endif
#define NT_UNROLL _Pragma("GCC unroll 16")
#if defined(__clang__) && defined(NT_NEON)
#define NT_UNROLL_BY_4 _Pragma("nounroll")  // unrolled, clang spills the tile's sums
#else
#define NT_UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif
#define NT_PREFETCH(address) __builtin_prefetch(address)
#define NT_PREFETCH_FAR(address) __builtin_prefetch(address, 0, 2)
#define NT_PREFETCH_TO_WRITE(address) __builtin_prefetch(address, 1)
#endif

namespace nt {
struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};
}  // namespace nt

#if defined(NT_AVX512)
#include "avx512.h"
#elif defined(NT_AVX2)
#include "avx2.h"
#elif defined(NT_NEON)
#include "neon.h"
#else
#error "Define the instruction set to build for."
#endif

namespace nt {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Touches at most `available` elements; the other lanes are zero.
template <class T>
NT_INLINE Vec load(const T* p, Index available) {
  if (available >= kLanes) return load(p);
  T padded[kLanes] = {};
  std::memcpy(padded, p, available * sizeof(T));
  return load(padded);
}

template <class T>
NT_INLINE void store(T* p, Vec a, Index available) {
  if (available >= kLanes) return store(p, a);
  T padded[kLanes];
  store(padded, a);
  std::memcpy(p, padded, available * sizeof(T));
}

NT_INLINE Vec splat_word(uint32_t bits) {
  float word;
  std::memcpy(&word, &bits, sizeof word);
  return splat(word);
}

template <class Combine>
NT_INLINE float reduce(Vec a, Combine combine) {
  float lanes[kLanes];
  store(lanes, a);
  NT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    NT_UNROLL for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

NT_INLINE float sum_of(Vec a) {
  return reduce(a, [](float x, float y) { return x + y; });
}

NT_INLINE float max_of(Vec a) {
  return reduce(a, [](float x, float y) { return std::max(x, y); });
}

// Zero below -60, which keeps slow subnormals out of later products. NaN stays NaN.
NT_INLINE Vec exp(Vec x) {
  const Vec floor = splat(-60.0f);
  const Vec clamped = min(splat(80.0f), max(floor, x));
  const Vec twos = round(clamped * splat(1.44269504f));
  // ln 2 in two parts, the first short enough to multiply exactly.
  const Vec rest = fma(twos, splat(-1.42860682e-6f), fma(twos, splat(-0.693145752f), clamped));
  Vec series = splat(1.0f / 5040);
  NT_UNROLL for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(coefficient));
  }
  return if_greater(floor, x, splat(0.0f), times_power_of_two(series, twos));
}

// As exp, for x up to a little over 0, and within 6e-5: enough for what is then rounded to BF16.
NT_INLINE Vec rough_exp(Vec x) {
  const Vec floor = splat(-60.0f);
  const Vec scaled = max(floor, x) * splat(1.44269504f), twos = round(scaled), rest = scaled - twos;
  Vec series = splat(0.00961812911f);  // of 2^rest
  NT_UNROLL for (float coefficient : {0.0555041087f, 0.240226507f, 0.693147181f, 1.0f}) {
    series = fma(series, rest, splat(coefficient));
  }
  return if_greater(floor, x, splat(0.0f), times_power_of_two(series, twos));
}

NT_INLINE Vec sigmoid(Vec x) { return splat(1.0f) / (splat(1.0f) + exp(splat(0.0f) - x)); }
NT_INLINE Vec tanh(Vec x) { return fma(sigmoid(x + x), splat(2.0f), splat(-1.0f)); }

}  // namespace nt
