// AVX2 with FMA and F16C. vec.h lists what an instruction set provides.
#pragma once
#include <immintrin.h>

#include <cstring>

namespace nt {

constexpr int kLanes = 8;
constexpr int kTileRows = 6, kTileVecs = 2;  // 12 of the 16 registers hold sums

struct Vec {
  __m256 raw;
};

NT_INLINE Vec splat(float x) { return {_mm256_set1_ps(x)}; }
NT_INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.raw, b.raw)}; }
NT_INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.raw, b.raw)}; }
NT_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)}; }
NT_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.raw, b.raw)}; }
NT_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.raw, b.raw)}; }
NT_INLINE Vec abs(Vec a) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.0f), a.raw)}; }

NT_INLINE Vec round(Vec a) {
  return {_mm256_round_ps(a.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}

NT_INLINE Vec times_power_of_two(Vec a, Vec exponent) {
  const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent.raw), _mm256_set1_epi32(127));
  return a * Vec{_mm256_castsi256_ps(_mm256_slli_epi32(biased, 23))};
}

NT_INLINE Vec if_greater(Vec a, Vec b, Vec then, Vec otherwise) {
  return {_mm256_blendv_ps(otherwise.raw, then.raw, _mm256_cmp_ps(a.raw, b.raw, _CMP_GT_OQ))};
}

NT_INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
NT_INLINE Vec load(const F16* p) { return {_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p))}; }

NT_INLINE Vec load(const BF16* p) {
  const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(wide, 16))};
}

NT_INLINE Vec load(const int8_t* p) {
  return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)))};
}

NT_INLINE void store(float* p, Vec a) { _mm256_storeu_ps(p, a.raw); }

NT_INLINE void store(F16* p, Vec a) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}

NT_INLINE void store(BF16* p, Vec a) {
  const __m256i bits = _mm256_castps_si256(a.raw);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(a.raw, a.raw, _CMP_UNORD_Q));
  const __m256i high = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
  const __m128i upper = _mm256_extracti128_si256(high, 1);
  _mm_storeu_si128((__m128i*)p, _mm_packus_epi32(_mm256_castsi256_si128(high), upper));
}

struct Codebook {
  __m256 low, high;

  explicit Codebook(const float* values)
      : low(_mm256_loadu_ps(values)), high(_mm256_loadu_ps(values + 8)) {}

  NT_INLINE Vec decode(const uint8_t* bytes) const {
    int32_t word;
    std::memcpy(&word, bytes, sizeof word);
    const __m256i shifts = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
    const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
    // The permutes read three bits of each code; the fourth picks between them.
    return {_mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                             _mm256_permutevar8x32_ps(high, codes),
                             _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)))};
  }

  NT_INLINE Vec look_up(Vec codes) const { return {_mm256_permutevar8x32_ps(low, _mm256_castps_si256(codes.raw))}; }
  NT_INLINE Vec decode_shuffled(const uint8_t* bytes) const { return decode(bytes); }
};

NT_INLINE void transpose(Vec (&v)[kLanes]) {
  __m256 pairs[8], quads[8];
  NT_UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i].raw, v[i + 1].raw);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i].raw, v[i + 1].raw);
  }
  NT_UNROLL for (int i = 0; i < 8; i += 4) {
    quads[i] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
    quads[i + 2] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0x44);
    quads[i + 3] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0xee);
  }
  NT_UNROLL for (int i = 0; i < 4; ++i) {
    v[i].raw = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4].raw = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

NT_INLINE __m256i words_of(Vec a) { return _mm256_castps_si256(a.raw); }
NT_INLINE Vec from_words(__m256i a) { return {_mm256_castsi256_ps(a)}; }
NT_INLINE Vec add_words(Vec a, Vec b) { return from_words(_mm256_add_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec subtract_words(Vec a, Vec b) { return from_words(_mm256_sub_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec multiply_words(Vec a, Vec b) { return from_words(_mm256_mullo_epi32(words_of(a), words_of(b))); }
NT_INLINE Vec xor_words(Vec a, Vec b) { return from_words(_mm256_xor_si256(words_of(a), words_of(b))); }
NT_INLINE Vec and_words(Vec a, Vec b) { return from_words(_mm256_and_si256(words_of(a), words_of(b))); }
NT_INLINE Vec words_to_floats(Vec a) { return {_mm256_cvtepi32_ps(words_of(a))}; }

NT_INLINE Vec look_up_bytes(Vec table, Vec indices) {
  return from_words(_mm256_shuffle_epi8(words_of(table), words_of(indices)));
}

template <int Bits>
NT_INLINE Vec shift_words(Vec a) { return from_words(_mm256_slli_epi32(words_of(a), Bits)); }

template <int Bits>
NT_INLINE Vec shift_words_down(Vec a) { return from_words(_mm256_srli_epi32(words_of(a), Bits)); }

NT_INLINE Vec shift_words(Vec a, int bits) { return from_words(_mm256_slli_epi32(words_of(a), bits)); }
NT_INLINE Vec shift_words_down(Vec a, int bits) { return from_words(_mm256_srli_epi32(words_of(a), bits)); }
NT_INLINE Vec bytes_to_words(const uint8_t* p) { return from_words(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p))); }

NT_INLINE Vec halves_to_floats(Vec a) {
  const __m256i low = _mm256_and_si256(words_of(a), _mm256_set1_epi32(0xffff));
  return {_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)))};
}

#ifdef NT_BYTE_DOT
constexpr int kWeightOffset = 128;
constexpr int kByteTileRows = 4, kByteTileStrips = 3;

// In assembly, since GCC copies and spills the sums around the intrinsic.
NT_INLINE Vec dot_bytes(Vec weights, Vec values, Vec sum) {
#if defined(__GNUC__) && defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(weights.raw), "x"(values.raw));
  return sum;
#else
  return from_words(_mm256_dpbusd_avx_epi32(words_of(sum), words_of(weights), words_of(values)));
#endif
}
#else
#define NT_SHORT_SUMS
constexpr int kByteTileRows = 4, kByteTileStrips = 3, kHeldStrips = 2;

NT_INLINE Vec square_root(Vec a) { return {_mm256_sqrt_ps(a.raw)}; }
NT_INLINE Vec byte_pairs(Vec a, Vec b) { return from_words(_mm256_maddubs_epi16(words_of(a), words_of(b))); }
NT_INLINE Vec negate_shorts(Vec a) { return from_words(_mm256_sub_epi16(_mm256_setzero_si256(), words_of(a))); }
NT_INLINE Vec widen_shorts(Vec a) { return from_words(_mm256_madd_epi16(words_of(a), _mm256_set1_epi16(1))); }

// In assembly, or GCC gathers the products first, and spills them.
NT_INLINE Vec add_byte_pairs(Vec values, Vec weights, Vec sum) {
#if defined(__GNUC__) && defined(__AVX2__)
  Vec pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum.raw), "=&x"(pairs.raw) : "x"(values.raw), "x"(weights.raw));
  return sum;
#else
  return from_words(_mm256_add_epi16(words_of(sum), _mm256_maddubs_epi16(words_of(values), words_of(weights))));
#endif
}

NT_INLINE Vec add_byte_pairs(Vec values, const float* weights, Vec sum) {
#if defined(__GNUC__) && defined(__AVX2__)
  Vec pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
          : "+x"(sum.raw), "=&x"(pairs.raw)
          : "x"(values.raw), "m"(*reinterpret_cast<const float(*)[kLanes]>(weights)));
  return sum;
#else
  return add_byte_pairs(values, load(weights), sum);
#endif
}
#endif

}  // namespace nt
