// AVX-512 (F, DQ, BW, VL), and its BF16 dot product where NT_BF16_DOT is defined.
// vec.h lists what an instruction set provides.
#pragma once
#include <immintrin.h>

namespace nt {

constexpr int kLanes = 16;
constexpr int kTileRows = 6, kTileVecs = 4;  // 24 of the 32 registers hold sums

struct Vec {
  __m512 raw;
};

NT_INLINE Vec splat(float x) { return {_mm512_set1_ps(x)}; }
NT_INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.raw, b.raw)}; }
NT_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
NT_INLINE Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.raw, b.raw)}; }
NT_INLINE Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.raw, b.raw)}; }
NT_INLINE Vec abs(Vec a) { return {_mm512_abs_ps(a.raw)}; }

NT_INLINE Vec round(Vec a) {
  return {_mm512_roundscale_ps(a.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}

NT_INLINE Vec times_power_of_two(Vec a, Vec exponent) {
  return {_mm512_scalef_ps(a.raw, exponent.raw)};
}

NT_INLINE Vec if_greater(Vec a, Vec b, Vec then, Vec otherwise) {
  const __mmask16 greater = _mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GT_OQ);
  return {_mm512_mask_blend_ps(greater, otherwise.raw, then.raw)};
}

NT_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }

NT_INLINE Vec load(const F16* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p))};
}

NT_INLINE Vec load(const BF16* p) {
  const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p));
  return {_mm512_castsi512_ps(_mm512_slli_epi32(wide, 16))};
}

NT_INLINE Vec load(const int8_t* p) {
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)))};
}

NT_INLINE void store(float* p, Vec a) { _mm512_storeu_ps(p, a.raw); }

NT_INLINE void store(F16* p, Vec a) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}

// In the low half of each lane. The BF16 conversion instruction flushes subnormals; torch does not.
NT_INLINE __m512i round_to_bf16(Vec a) {
  const __m512i bits = _mm512_castps_si512(a.raw);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
  const __mmask16 nan = _mm512_cmp_ps_mask(a.raw, a.raw, _CMP_UNORD_Q);
  return _mm512_mask_blend_epi32(nan, _mm512_srli_epi32(rounded, 16), _mm512_set1_epi32(0x7fc0));
}

NT_INLINE void store(BF16* p, Vec a) {
#ifdef NT_BF16_DOT
  constexpr int subnormal = 0x20;
  if (!_mm512_fpclass_ps_mask(a.raw, subnormal)) {
    return _mm256_storeu_si256((__m256i*)p, (__m256i)_mm512_cvtneps_pbh(a.raw));
  }
#endif
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16(round_to_bf16(a)));
}

struct Codebook {
  __m512 table;

  explicit Codebook(const float* values) : table(_mm512_loadu_ps(values)) {}

  NT_INLINE Vec decode(const uint8_t* bytes) const {
    const __m512i words = _mm512_castsi128_si512(_mm_loadl_epi64((const __m128i*)bytes));
    const __m512i halves = _mm512_set_epi32(1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0);
    const __m512i shifts = _mm512_set_epi32(24, 28, 16, 20, 8, 12, 0, 4, 24, 28, 16, 20, 8, 12, 0, 4);
    const __m512i codes = _mm512_srlv_epi32(_mm512_permutexvar_epi32(halves, words), shifts);
    return {_mm512_permutexvar_ps(codes, table)};  // reads the low four bits of each lane
  }

  NT_INLINE Vec look_up(Vec codes) const { return {_mm512_permutexvar_ps(_mm512_castps_si512(codes.raw), table)}; }

  NT_INLINE Vec decode_shuffled(const uint8_t* bytes) const {
    int64_t word;
    std::memcpy(&word, bytes, sizeof word);
    const __m512i shifts = _mm512_set_epi32(28, 28, 24, 24, 20, 20, 16, 16, 12, 12, 8, 8, 4, 4, 0, 0);
    return {_mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(word), shifts), table)};
  }
};

// With shuffles that keep their operands: the general one costs a copy each time.
NT_INLINE void transpose(Vec (&v)[kLanes]) {
  __m512 a[kLanes], b[kLanes];
  NT_UNROLL for (int i = 0; i < kLanes; i += 2) {
    a[i] = _mm512_unpacklo_ps(v[i].raw, v[i + 1].raw);
    a[i + 1] = _mm512_unpackhi_ps(v[i].raw, v[i + 1].raw);
  }
  NT_UNROLL for (int i = 0; i < kLanes; i += 4) {
    NT_UNROLL for (int j = 0; j < 2; ++j) {
      b[i + 2 * j] = _mm512_shuffle_ps(a[i + j], a[i + j + 2], 0x44);
      b[i + 2 * j + 1] = _mm512_shuffle_ps(a[i + j], a[i + j + 2], 0xee);
    }
  }
  NT_UNROLL for (int i = 0; i < 4; ++i) {
    const __m512 top[] = {_mm512_shuffle_f32x4(b[i], b[i + 4], 0x88), _mm512_shuffle_f32x4(b[i], b[i + 4], 0xdd)};
    const __m512 bottom[] = {_mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0x88), _mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0xdd)};
    NT_UNROLL for (int j = 0; j < 2; ++j) {
      v[i + 4 * j].raw = _mm512_shuffle_f32x4(top[j], bottom[j], 0x88);
      v[i + 4 * j + 8].raw = _mm512_shuffle_f32x4(top[j], bottom[j], 0xdd);
    }
  }
}

#ifdef NT_BF16_DOT
// Flushes subnormals, as the dot product would.
NT_INLINE Vec pair_bf16(Vec first, Vec second) {
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_or_si512(lanes, _mm512_slli_epi32(lanes, 16)),
                                         _mm512_set1_epi32(kLanes << 16));
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second.raw, first.raw);
  return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves))};
}

NT_INLINE Vec dot_bf16_pairs(Vec a, Vec b, Vec sum) {
  return {_mm512_dpbf16_ps(sum.raw, (__m512bh)a.raw, (__m512bh)b.raw)};
}
#endif

NT_INLINE __m512i words_of(Vec a) { return _mm512_castps_si512(a.raw); }
NT_INLINE Vec from_words(__m512i a) { return {_mm512_castsi512_ps(a)}; }
NT_INLINE Vec add_words(Vec a, Vec b) { return from_words(_mm512_add_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec subtract_words(Vec a, Vec b) { return from_words(_mm512_sub_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec multiply_words(Vec a, Vec b) { return from_words(_mm512_mullo_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec xor_words(Vec a, Vec b) { return from_words(_mm512_xor_si512(words_of(a), words_of(b))); }
NT_INLINE Vec and_words(Vec a, Vec b) { return from_words(_mm512_and_si512(words_of(a), words_of(b))); }
NT_INLINE Vec words_to_floats(Vec a) { return {_mm512_cvtepi32_ps(words_of(a))}; }

NT_INLINE Vec look_up_bytes(Vec table, Vec indices) {
  return from_words(_mm512_shuffle_epi8(words_of(table), words_of(indices)));
}

template <int Bits>
NT_INLINE Vec shift_words(Vec a) { return from_words(_mm512_slli_epi32(words_of(a), Bits)); }

template <int Bits>
NT_INLINE Vec shift_words_down(Vec a) { return from_words(_mm512_srli_epi32(words_of(a), Bits)); }

NT_INLINE Vec shift_words(Vec a, int bits) { return from_words(_mm512_slli_epi32(words_of(a), bits)); }
NT_INLINE Vec shift_words_down(Vec a, int bits) { return from_words(_mm512_srli_epi32(words_of(a), bits)); }
NT_INLINE Vec bytes_to_words(const uint8_t* p) { return from_words(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p))); }
NT_INLINE Vec halves_to_floats(Vec a) { return {_mm512_cvtph_ps(_mm512_cvtepi32_epi16(words_of(a)))}; }

#ifdef NT_BYTE_DOT
constexpr int kWeightOffset = 128;
constexpr int kByteTileRows = 8, kByteTileStrips = 3;

// In assembly, since GCC copies and spills the sums around the intrinsic.
NT_INLINE Vec dot_bytes(Vec weights, Vec values, Vec sum) {
#if defined(__GNUC__) && defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(values.raw));
  return sum;
#else
  return from_words(_mm512_dpbusd_epi32(words_of(sum), words_of(weights), words_of(values)));
#endif
}
#else
#define NT_SHORT_SUMS
constexpr int kByteTileRows = 8, kByteTileStrips = 3, kHeldStrips = 3;

NT_INLINE Vec square_root(Vec a) { return {_mm512_sqrt_ps(a.raw)}; }
NT_INLINE Vec byte_pairs(Vec a, Vec b) { return from_words(_mm512_maddubs_epi16(words_of(a), words_of(b))); }
NT_INLINE Vec negate_shorts(Vec a) { return from_words(_mm512_sub_epi16(_mm512_setzero_si512(), words_of(a))); }
NT_INLINE Vec widen_shorts(Vec a) { return from_words(_mm512_madd_epi16(words_of(a), _mm512_set1_epi16(1))); }

// In assembly, or GCC gathers the products first, and spills them.
NT_INLINE Vec add_byte_pairs(Vec values, Vec weights, Vec sum) {
#if defined(__GNUC__) && defined(__AVX512F__)
  Vec pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum.raw), "=&v"(pairs.raw) : "v"(values.raw), "v"(weights.raw));
  return sum;
#else
  return from_words(_mm512_add_epi16(words_of(sum), _mm512_maddubs_epi16(words_of(values), words_of(weights))));
#endif
}

NT_INLINE Vec add_byte_pairs(Vec values, const float* weights, Vec sum) {
#if defined(__GNUC__) && defined(__AVX512F__)
  Vec pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
          : "+v"(sum.raw), "=&v"(pairs.raw)
          : "v"(values.raw), "m"(*reinterpret_cast<const float(*)[kLanes]>(weights)));
  return sum;
#else
  return add_byte_pairs(values, load(weights), sum);
#endif
}
#endif

}  // namespace nt
