// AArch64 NEON, and its BF16 dot product where NT_BF16_DOT is defined.
// vec.h lists what an instruction set provides.
#pragma once
#include <arm_neon.h>

#include <cstring>

namespace nt {

// Two registers to a vector, so that 16-bit values and table look-ups fill a whole one.
constexpr int kLanes = 8;
constexpr int kTileRows = 6, kTileVecs = 2;  // 24 of the 32 registers hold sums

struct Vec {
  float32x4_t low, high;
};

NT_INLINE Vec splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
NT_INLINE Vec operator+(Vec a, Vec b) { return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
NT_INLINE Vec operator-(Vec a, Vec b) { return {vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)}; }
NT_INLINE Vec operator*(Vec a, Vec b) { return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)}; }
NT_INLINE Vec operator/(Vec a, Vec b) { return {vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)}; }

NT_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

// Not the "nm" forms, which would hide a NaN.
NT_INLINE Vec max(Vec a, Vec b) { return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
NT_INLINE Vec min(Vec a, Vec b) { return {vminq_f32(a.low, b.low), vminq_f32(a.high, b.high)}; }
NT_INLINE Vec abs(Vec a) { return {vabsq_f32(a.low), vabsq_f32(a.high)}; }
NT_INLINE Vec round(Vec a) { return {vrndnq_f32(a.low), vrndnq_f32(a.high)}; }

NT_INLINE float32x4_t power_of_two(float32x4_t exponent) {
  return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtq_s32_f32(exponent), vdupq_n_s32(127)), 23));
}

NT_INLINE Vec times_power_of_two(Vec a, Vec exponent) {
  return a * Vec{power_of_two(exponent.low), power_of_two(exponent.high)};
}

NT_INLINE Vec if_greater(Vec a, Vec b, Vec then, Vec otherwise) {
  return {vbslq_f32(vcgtq_f32(a.low, b.low), then.low, otherwise.low),
          vbslq_f32(vcgtq_f32(a.high, b.high), then.high, otherwise.high)};
}

// Lane i has lower[i] in its low 16 bits and upper[i] in its high 16.
NT_INLINE Vec join_halves(uint16x8_t lower, uint16x8_t upper) {
  return {vreinterpretq_f32_u16(vzip1q_u16(lower, upper)), vreinterpretq_f32_u16(vzip2q_u16(lower, upper))};
}

// Memory is read and written as bytes. GCC takes vld1q_f32 to touch only floats, and the panels
// pass BF16 pairs through float pointers.
NT_INLINE uint8x16_t load_bytes(const void* p) { return vld1q_u8(static_cast<const uint8_t*>(p)); }
NT_INLINE void store_bytes(void* p, uint8x16_t bytes) { vst1q_u8(static_cast<uint8_t*>(p), bytes); }

NT_INLINE Vec load(const float* p) {
  return {vreinterpretq_f32_u8(load_bytes(p)), vreinterpretq_f32_u8(load_bytes(p + 4))};
}

NT_INLINE Vec load(const F16* p) {
  const float16x8_t values = vreinterpretq_f16_u8(load_bytes(p));
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
}

NT_INLINE Vec load(const BF16* p) { return join_halves(vdupq_n_u16(0), vreinterpretq_u16_u8(load_bytes(p))); }

NT_INLINE Vec load(const int8_t* p) {
  const int16x8_t wide = vmovl_s8(vld1_s8(p));
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))};
}

NT_INLINE void store(float* p, Vec a) {
  store_bytes(p, vreinterpretq_u8_f32(a.low));
  store_bytes(p + 4, vreinterpretq_u8_f32(a.high));
}

NT_INLINE void store(F16* p, Vec a) {
  store_bytes(p, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high)));
}

#ifdef NT_BF16_DOT
// Unlike x86's, this conversion keeps subnormals, as torch does.
NT_INLINE uint16x8_t round_to_bf16(Vec a) {
  return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(a.low), a.high));
}
#else
// In the high half of each lane. A NaN becomes all ones, since rounding could carry it to zero.
NT_INLINE uint16x8_t round_lanes_to_bf16(float32x4_t a) {
  const uint32x4_t bits = vreinterpretq_u32_f32(a);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
  return vreinterpretq_u16_u32(vornq_u32(rounded, vceqq_f32(a, a)));
}

NT_INLINE uint16x8_t round_to_bf16(Vec a) {
  return vuzp2q_u16(round_lanes_to_bf16(a.low), round_lanes_to_bf16(a.high));
}
#endif

NT_INLINE void store(BF16* p, Vec a) { store_bytes(p, vreinterpretq_u8_u16(round_to_bf16(a))); }

// The values' low and high halves are looked up apart: tables of four registers are slow.
struct Codebook {
  uint8x16x2_t lower, upper;  // a register holds the same byte of all 16 values

  explicit Codebook(const float* values) {
    const uint8x16x4_t planes = vld4q_u8(reinterpret_cast<const uint8_t*>(values));
    lower = {{planes.val[0], planes.val[1]}};
    upper = {{planes.val[2], planes.val[3]}};
  }

  NT_INLINE Vec decode(const uint8_t* bytes) const {
    static constexpr uint8_t sources[16] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    static constexpr int8_t shifts[16] = {-4, -4, 0, 0, -4, -4, 0, 0, -4, -4, 0, 0, -4, -4, 0, 0};
    uint32_t word;
    std::memcpy(&word, bytes, sizeof word);
    const uint8x16_t spread = vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(word)), vld1q_u8(sources));
    // Each code twice, the second time plus 16, which reads the table's second register.
    const uint8x16_t registers = vreinterpretq_u8_u16(vdupq_n_u16(16 << 8));
    return read_table(vbslq_u8(vdupq_n_u8(15), vshlq_u8(spread, vld1q_s8(shifts)), registers));
  }

  NT_INLINE Vec look_up(Vec codes) const {
    const uint16x8_t halves = vuzp1q_u16(vreinterpretq_u16_f32(codes.low), vreinterpretq_u16_f32(codes.high));
    return read_table(vreinterpretq_u8_u16(vmlaq_n_u16(vdupq_n_u16(16 << 8), halves, 0x101)));
  }

  NT_INLINE Vec read_table(uint8x16_t index) const {
    return join_halves(vreinterpretq_u16_u8(vqtbl2q_u8(lower, index)),
                       vreinterpretq_u16_u8(vqtbl2q_u8(upper, index)));
  }

  NT_INLINE Vec decode_shuffled(const uint8_t* bytes) const { return decode(bytes); }
};

NT_INLINE void transpose_quarter(float32x4_t& a, float32x4_t& b, float32x4_t& c, float32x4_t& d) {
  const float32x4_t ac_front = vzip1q_f32(a, c), ac_back = vzip2q_f32(a, c);
  const float32x4_t bd_front = vzip1q_f32(b, d), bd_back = vzip2q_f32(b, d);
  a = vzip1q_f32(ac_front, bd_front);
  b = vzip2q_f32(ac_front, bd_front);
  c = vzip1q_f32(ac_back, bd_back);
  d = vzip2q_f32(ac_back, bd_back);
}

NT_INLINE void transpose(Vec (&v)[kLanes]) {
  NT_UNROLL for (int i = 0; i < kLanes; i += 4) {
    transpose_quarter(v[i].low, v[i + 1].low, v[i + 2].low, v[i + 3].low);
    transpose_quarter(v[i].high, v[i + 1].high, v[i + 2].high, v[i + 3].high);
  }
  NT_UNROLL for (int i = 0; i < 4; ++i) {
    const float32x4_t above = v[i].high;
    v[i].high = v[i + 4].low;
    v[i + 4].low = above;
  }
}

#ifdef NT_BF16_DOT
NT_INLINE Vec pair_bf16(Vec first, Vec second) {
  return join_halves(round_to_bf16(first), round_to_bf16(second));
}

NT_INLINE Vec dot_bf16_pairs(Vec a, Vec b, Vec sum) {
  return {vbfdotq_f32(sum.low, vreinterpretq_bf16_f32(a.low), vreinterpretq_bf16_f32(b.low)),
          vbfdotq_f32(sum.high, vreinterpretq_bf16_f32(a.high), vreinterpretq_bf16_f32(b.high))};
}
#endif

template <class Combine>
NT_INLINE Vec on_words(Vec a, Vec b, Combine combine) {
  const auto half = [&](float32x4_t x, float32x4_t y) {
    return vreinterpretq_f32_u32(combine(vreinterpretq_u32_f32(x), vreinterpretq_u32_f32(y)));
  };
  return {half(a.low, b.low), half(a.high, b.high)};
}

NT_INLINE Vec add_words(Vec a, Vec b) { return on_words(a, b, [](auto x, auto y) { return vaddq_u32(x, y); }); }
NT_INLINE Vec subtract_words(Vec a, Vec b) { return on_words(a, b, [](auto x, auto y) { return vsubq_u32(x, y); }); }
NT_INLINE Vec multiply_words(Vec a, Vec b) { return on_words(a, b, [](auto x, auto y) { return vmulq_u32(x, y); }); }
NT_INLINE Vec xor_words(Vec a, Vec b) { return on_words(a, b, [](auto x, auto y) { return veorq_u32(x, y); }); }
NT_INLINE Vec and_words(Vec a, Vec b) { return on_words(a, b, [](auto x, auto y) { return vandq_u32(x, y); }); }

NT_INLINE Vec look_up_bytes(Vec table, Vec indices) {
  return on_words(table, indices, [](auto x, auto y) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(x), vreinterpretq_u8_u32(y)));
  });
}

template <int Bits>
NT_INLINE Vec shift_words(Vec a) { return on_words(a, a, [](auto x, auto) { return vshlq_n_u32(x, Bits); }); }

template <int Bits>
NT_INLINE Vec shift_words_down(Vec a) { return on_words(a, a, [](auto x, auto) { return vshrq_n_u32(x, Bits); }); }

NT_INLINE Vec shift_words(Vec a, int bits) {
  return on_words(a, a, [bits](auto x, auto) { return vshlq_u32(x, vdupq_n_s32(bits)); });
}

NT_INLINE Vec shift_words_down(Vec a, int bits) { return shift_words(a, -bits); }
NT_INLINE Vec bytes_to_words(const uint8_t* p) { return join_halves(vmovl_u8(vld1_u8(p)), vdupq_n_u16(0)); }

NT_INLINE Vec halves_to_floats(Vec a) {
  const float16x8_t values = vreinterpretq_f16_u16(vuzp1q_u16(vreinterpretq_u16_f32(a.low), vreinterpretq_u16_f32(a.high)));
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
}

NT_INLINE Vec words_to_floats(Vec a) {
  return {vcvtq_f32_s32(vreinterpretq_s32_f32(a.low)), vcvtq_f32_s32(vreinterpretq_s32_f32(a.high))};
}

constexpr int kWeightOffset = 0;  // both operands are signed

NT_INLINE Vec dot_bytes(Vec weights, Vec values, Vec sum) {
  const auto half = [](float32x4_t first, float32x4_t second, float32x4_t before) {
    const int8x16_t a = vreinterpretq_s8_f32(first), b = vreinterpretq_s8_f32(second);
#ifdef NT_BYTE_DOT
    return vreinterpretq_f32_s32(vdotq_s32(vreinterpretq_s32_f32(before), a, b));
#else
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(before), pairs));
#endif
  };
  return {half(weights.low, values.low, sum.low), half(weights.high, values.high, sum.high)};
}

#ifdef NT_BYTE_MATRICES
constexpr int kByteTileRows = 8, kByteTileStrips = 1;

// i8mm multiplies two rows by two columns over eight bytes, so each lane's two words go together.
NT_INLINE void pair_lines(Vec& first, Vec& second) {
  const Vec front{vzip1q_f32(first.low, second.low), vzip2q_f32(first.low, second.low)};
  second = {vzip1q_f32(first.high, second.high), vzip2q_f32(first.high, second.high)};
  first = front;
}

NT_INLINE void multiply_byte_matrices(const float* left, const float* right, Index lines, Vec (&sums)[8][1]) {
  int32x4_t squares[4][4] = {};
  for (Index at = 0; at < lines * kLanes; at += 2 * kLanes) {
    NT_UNROLL for (int i = 0; i < 4; ++i) {
      NT_UNROLL for (int j = 0; j < 4; ++j) {
        squares[i][j] = vmmlaq_s32(squares[i][j], vreinterpretq_s8_u8(load_bytes(left + at + 4 * i)),
                                   vreinterpretq_s8_u8(load_bytes(right + at + 4 * j)));
      }
    }
  }
  NT_UNROLL for (int i = 0; i < 4; ++i) {
    const auto square = [&](int j) { return vreinterpretq_f32_s32(squares[i][j]); };
    const auto upper = [&](int j) { return vcombine_f32(vget_low_f32(square(j)), vget_low_f32(square(j + 1))); };
    const auto lower = [&](int j) { return vcombine_f32(vget_high_f32(square(j)), vget_high_f32(square(j + 1))); };
    sums[2 * i][0] = {upper(0), upper(2)};
    sums[2 * i + 1][0] = {lower(0), lower(2)};
  }
}
#else
constexpr int kByteTileRows = 4, kByteTileStrips = 3;
#endif

}  // namespace nt
