// One small decoder for each type of block: kernels/block_types.py has the same table.
//
// A weight is scale * (code - kZero) + offset, and kGroup weights share the scale and the offset.
// A decoder reads its block through `b`, which serves two kinds of vector. In training, the lanes are
// neighbouring weights of one row. In decoding, each lane is a row, and has four weights as bytes.
//   b.bytes(at)       the bytes from `at` on, one for each weight of the vector
//   b.bits(at, from)  likewise, the bits of the word at `at`
//   b.byte(at), b.half(at), b.single(at)   one number of the block
#pragma once
#include <tuple>

#include "simd/vec.h"

namespace nt::block_types {

struct Words {
  Vec raw;
};

NT_INLINE Words operator&(Words a, uint32_t mask) { return {and_words(a.raw, splat_word(mask))}; }
NT_INLINE Words operator^(Words a, uint32_t mask) { return {xor_words(a.raw, splat_word(mask))}; }
NT_INLINE Words operator^(Words a, Words b) { return {xor_words(a.raw, b.raw)}; }
NT_INLINE Words operator+(Words a, Words b) { return {add_words(a.raw, b.raw)}; }
NT_INLINE Words operator>>(Words a, int bits) { return bits ? Words{shift_words_down(a.raw, bits)} : a; }
NT_INLINE Words operator<<(Words a, int bits) { return bits ? Words{shift_words(a.raw, bits)} : a; }
NT_INLINE Vec to_float(Words a) { return words_to_floats(a.raw); }
NT_INLINE Vec to_float(uint32_t a) { return splat(static_cast<float>(static_cast<int32_t>(a))); }

constexpr uint32_t kEachByte = 0x01010101;

// Runs of `Run` bytes from `Start` on. Each holds `Run` numbers in its lowest bits, the next `Run` above
// them, and so on. This is where number i is.
template <unsigned Start, unsigned Bits, unsigned Run>
struct Plane {
  static constexpr unsigned kMask = (1 << Bits) - 1;
  static constexpr unsigned at(unsigned i) { return Start + i / (Run * 8 / Bits) * Run + i % Run; }
  static constexpr unsigned shift(unsigned i) { return i / Run % (8 / Bits) * Bits; }

  template <class B>
  static NT_INLINE Words codes(const B& b, unsigned i, unsigned place = 0) {  // moved up by `place` bits
    const Words bytes = b.bytes(at(i));
    return (shift(i) < place ? bytes << (place - shift(i)) : bytes >> (shift(i) - place)) & (kMask << place) * kEachByte;
  }
  template <class B>
  static NT_INLINE auto number(const B& b, unsigned i) { return b.byte(at(i)) >> shift(i) & kMask; }
};

// `Levels` is 16 bytes in four words.
template <uint32_t... Levels>
NT_INLINE Words looked_up(Words nibbles) {
  alignas(64) static constexpr uint32_t table[16] = {Levels..., Levels..., Levels..., Levels...};
  return {look_up_bytes(load(reinterpret_cast<const float*>(table)), nibbles.raw)};
}

// `Id` is GGUF's number for the type. Ours begin at 100.
template <int Id, unsigned Weights, unsigned Bytes, int Zero, unsigned Group = 32>
struct Block {
  static constexpr int kId = Id, kZero = Zero;
  static constexpr unsigned kWeights = Weights, kBytes = Bytes, kGroup = Group;
  static constexpr bool kHasOffset = false;
  static constexpr bool kIsWide = false;   // whether a code can pass 127
  static constexpr bool kIsFloat = false;  // whether `level` gives a code's value, which is no integer

  template <class B>
  static NT_INLINE Vec scale(const B& b, unsigned) { return b.half(0); }
};

#define NT_DECODES template <class B> static NT_INLINE auto

struct Q4_0 : Block<2, 32, 18, 8> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<2, 4, 16>::codes(b, i); }
};

struct Q4_1 : Block<3, 32, 20, 0> {
  static constexpr bool kHasOffset = true;
  NT_DECODES codes(const B& b, unsigned i) { return Plane<4, 4, 16>::codes(b, i); }
  NT_DECODES offset(const B& b, unsigned) { return b.half(2); }
};

struct Q5_0 : Block<6, 32, 22, 16> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<6, 4, 16>::codes(b, i) + (b.bits(2, i) << 4); }
};

struct Q5_1 : Block<7, 32, 24, 0> {
  static constexpr bool kHasOffset = true;
  NT_DECODES codes(const B& b, unsigned i) { return Plane<8, 4, 16>::codes(b, i) + (b.bits(4, i) << 4); }
  NT_DECODES offset(const B& b, unsigned) { return b.half(2); }
};

struct Q8_0 : Block<8, 32, 34, 128> {
  static constexpr bool kIsWide = true;
  NT_DECODES codes(const B& b, unsigned i) { return b.bytes(2 + i) ^ 128 * kEachByte; }
};

struct Q2_K : Block<10, 256, 84, 0, 16> {
  static constexpr bool kHasOffset = true;
  NT_DECODES codes(const B& b, unsigned i) { return Plane<16, 2, 32>::codes(b, i); }
  NT_DECODES scale(const B& b, unsigned g) { return b.half(80) * to_float(b.byte(g) & 15); }
  NT_DECODES offset(const B& b, unsigned g) { return (splat(0) - b.half(82)) * to_float(b.byte(g) >> 4); }
};

struct Q3_K : Block<11, 256, 110, 4, 16> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<32, 2, 32>::codes(b, i) ^ Plane<0, 1, 32>::codes(b, i, 2); }
  NT_DECODES scale(const B& b, unsigned g) {
    return b.half(108) * (to_float(Plane<96, 4, 8>::number(b, g) + (Plane<104, 2, 4>::number(b, g) << 4)) - splat(32));
  }
};

// Eight scales and eight offsets of six bits each, in twelve bytes.
template <int Id, unsigned Bytes>
struct SixBitScales : Block<Id, 256, Bytes, 0> {
  static constexpr bool kHasOffset = true;
  NT_DECODES six_bits(const B& b, unsigned g, unsigned side) {
    if (g < 4) return to_float(b.byte(4 + 4 * side + g) & 63);
    return to_float((b.byte(8 + g) >> 4 * side & 15) + (b.byte(4 * side + g) >> 2 & 48));
  }
  NT_DECODES scale(const B& b, unsigned g) { return b.half(0) * six_bits(b, g, 0); }
  NT_DECODES offset(const B& b, unsigned g) { return (splat(0) - b.half(2)) * six_bits(b, g, 1); }
};

struct Q4_K : SixBitScales<12, 144> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<16, 4, 32>::codes(b, i); }
};

struct Q5_K : SixBitScales<13, 176> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<48, 4, 32>::codes(b, i) ^ Plane<16, 1, 32>::codes(b, i, 4); }
};

struct Q6_K : Block<14, 256, 210, 32, 16> {
  NT_DECODES codes(const B& b, unsigned i) { return Plane<0, 4, 64>::codes(b, i) ^ Plane<128, 2, 32>::codes(b, i, 4); }
  NT_DECODES scale(const B& b, unsigned g) { return b.half(208) * (to_float(b.byte(192 + g) ^ 128) - splat(128)); }
};

NT_INLINE Words uneven_levels(Words nibbles) { return looked_up<0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5>(nibbles); }

struct IQ4_NL : Block<20, 32, 18, 128> {
  static constexpr bool kIsWide = true;
  NT_DECODES codes(const B& b, unsigned i) { return uneven_levels(Plane<2, 4, 16>::codes(b, i)); }
};

struct IQ4_XS : Block<23, 256, 136, 128> {
  static constexpr bool kIsWide = true;
  NT_DECODES codes(const B& b, unsigned i) { return uneven_levels(Plane<8, 4, 16>::codes(b, i)); }
  NT_DECODES scale(const B& b, unsigned g) {
    return b.half(0) * (to_float(Plane<4, 4, 1>::number(b, g) + (Plane<2, 2, 1>::number(b, g) << 4)) - splat(32));
  }
};

struct MXFP4 : Block<39, 32, 17, 12> {
  NT_DECODES codes(const B& b, unsigned i) {
    return looked_up<0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608>(Plane<1, 4, 16>::codes(b, i));
  }
  NT_DECODES scale(const B& b, unsigned) {  // in two steps, since the least powers are subnormal
    const Vec power = to_float(b.byte(0)) - splat(128), half = round(power * splat(0.5f));
    return times_power_of_two(times_power_of_two(splat(1), half), power - half);
  }
};

// GPTQ's, AWQ's and compressed-tensors': the codes, a float32 scale, and the code that stands for zero.
template <int Id, unsigned Bits, unsigned Weights, unsigned End = Weights * Bits / 8>
struct Integers : Block<Id, Weights, End + 5, 0> {
  static constexpr bool kHasOffset = true, kIsWide = Bits == 8;
  NT_DECODES codes(const B& b, unsigned i) { return Plane<0, Bits, 16>::codes(b, i); }
  NT_DECODES scale(const B& b, unsigned) { return b.single(End); }
  NT_DECODES offset(const B& b, unsigned) { return (splat(0) - b.single(End)) * to_float(b.byte(End + 4)); }
};

// E4M3 bytes, and a float32 scale.
template <int Id, unsigned Weights>
struct Fp8 : Block<Id, Weights, Weights + 4, 0> {
  static constexpr bool kIsFloat = true;
  NT_DECODES level(const B& b, unsigned i) {  // as a float16 whose exponent is 8 too low
    const Words bytes = b.bytes(i);
    return halves_to_floats(((bytes + (bytes & 128)) << 7).raw) * splat(256);
  }
  NT_DECODES scale(const B& b, unsigned) { return b.single(Weights); }
};

#undef NT_DECODES

using All = std::tuple<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
                       Integers<100, 4, 32>, Integers<101, 4, 128>, Integers<102, 8, 32>, Integers<103, 8, 128>,
                       Fp8<104, 32>, Fp8<105, 128>>;

// Calls use(type) for the one with this number.
template <class Use>
NT_INLINE void with_block_type(int id, Use use) {
  std::apply([&](auto... each) { (void)((each.kId == id && (use(each), true)) || ...); }, All{});
}

}  // namespace nt::block_types
