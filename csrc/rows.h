// Reading and writing a run of one row of a matrix, whatever its format.
#pragma once
#include <array>
#include <type_traits>

#include "simd/vec.h"

namespace nt {

constexpr int kNestedBlockShift = 8;
constexpr Index kBytesAhead = 2048;  // of a stream of weights, to cover memory's latency

constexpr bool is_packed(Format format) { return format >= Format::nibbles; }

template <class T>
constexpr Format format_of = std::is_same_v<T, float>  ? Format::f32
                             : std::is_same_v<T, BF16> ? Format::bf16
                                                       : Format::f16;

// Calls use(pointer) with the pointer typed as a float format says.
template <class Use>
NT_INLINE void with_type(Format format, void* data, Use use) {
  if (format == Format::f32) return use(static_cast<float*>(data));
  if (format == Format::bf16) return use(static_cast<BF16*>(data));
  return use(static_cast<F16*>(data));
}

template <class From, class To>
NT_INLINE void convert(const From* from, Index count, To* to) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

NT_INLINE float block_scale(const Matrix& m, Index block) {
  if (!m.nested_scales) return static_cast<const float*>(m.scales)[block];
  const uint8_t code = static_cast<const uint8_t*>(m.scales)[block];
  return m.nested_map[code] * m.nested_scales[block >> kNestedBlockShift] + *m.nested_offset;
}

// The scales of `count` blocks: as they are stored, or decoded into `buffer`.
inline const float* read_scales(const Matrix& m, Index first, Index count, float* buffer) {
  if (!m.nested_scales) return static_cast<const float*>(m.scales) + first;
  const uint8_t* codes = static_cast<const uint8_t*>(m.scales) + first;
  const float *const map = m.nested_map, offset = *m.nested_offset;
  for (Index i = 0; i < count;) {
    const Index outer = (first + i) >> kNestedBlockShift;
    const Index stop = std::min(count, ((outer + 1) << kNestedBlockShift) - first);
    const float scale = m.nested_scales[outer];
    for (; i < stop; ++i) buffer[i] = map[codes[i]] * scale + offset;
  }
  return buffer;
}

// Blocks run over the flattened matrix, so a run can start anywhere in a block, or in a byte.
template <class T>
void decode_nibbles(const Matrix& m, Index at, Index count, T* out) {
  const uint8_t* bytes = static_cast<const uint8_t*>(m.data);
  const Codebook codebook(m.codebook);
  const int shift = m.block_shift;
  for (const Index end = at + count; at < end;) {
    const Index block = at >> shift, stop = std::min(end, (block + 1) << shift);
    const Vec scale = splat(block_scale(m, block));
    const auto decode_one = [&] {
      const int code = at & 1 ? bytes[at >> 1] & 15 : bytes[at >> 1] >> 4;
      store(out++, splat(m.codebook[code]) * scale, 1);
      ++at;
    };
    if (at & 1) decode_one();
    for (; at + kLanes <= stop; at += kLanes, out += kLanes) {
      store(out, codebook.decode(bytes + (at >> 1)) * scale);
    }
    while (at < stop) decode_one();
  }
}

// kLanes codes of two or three bits. Eight of them fill `Bits` bytes, and a lane picks its own.
template <int Bits>
NT_INLINE Vec decode_narrow_vector(const Codebook& codebook, const uint8_t* bytes) {
  static constexpr auto ahead = [] {
    std::array<uint32_t, 16> factors{};
    for (int lane = 0; lane < 16; ++lane) factors[lane] = 1u << lane % 8 * Bits;
    return factors;
  }();
  static constexpr float eights[16] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
  const auto eight_codes = [](const uint8_t* b) {
    return splat_word(uint32_t{b[0]} << 24 | b[1] << 16 | (Bits == 3 ? b[2] << 8 : 0));
  };
  Vec words = eight_codes(bytes);
  if constexpr (kLanes > 8) words = if_greater(load(eights), splat(0), eight_codes(bytes + Bits), words);
  words = multiply_words(words, load(reinterpret_cast<const float*>(ahead.data())));
  return codebook.look_up(shift_words_down<32 - Bits>(words));
}

template <int Bits, class T>
void decode_narrow(const Matrix& m, Index at, Index count, T* out) {
  const uint8_t* bytes = static_cast<const uint8_t*>(m.data);
  const Codebook codebook(m.codebook);
  const int shift = m.block_shift;
  for (const Index end = at + count; at < end;) {
    const Index block = at >> shift, stop = std::min(end, (block + 1) << shift);
    const Vec scale = splat(block_scale(m, block));
    const auto decode_one = [&] {
      const Index first = at * Bits, last = first + Bits - 1;
      const int pair = bytes[first >> 3] << 8 | bytes[last >> 3];
      store(out++, splat(m.codebook[pair >> (16 - Bits - (first & 7)) & ((1 << Bits) - 1)]) * scale, 1);
      ++at;
    };
    while (at * Bits % 8 && at < stop) decode_one();
    for (; at + kLanes <= stop; at += kLanes, out += kLanes) {
      store(out, decode_narrow_vector<Bits>(codebook, bytes + (at * Bits >> 3)) * scale);
    }
    while (at < stop) decode_one();
  }
}

template <class T>
void decode_int8(const int8_t* codes, float absmax, Index count, T* out) {
  for (Index i = 0; i < count; i += kLanes) {
    store(out + i, load(codes + i, count - i) * splat(absmax) * splat(1.0f / 127), count - i);
  }
}

// Of the block that holds the weight `at` of the flattened matrix.
NT_INLINE Index block_offset(const Matrix& m, Index at) { return (at >> m.block_shift) * m.block_bytes; }

template <class T>
void decode_blocks(const Matrix& m, Index row, Index col, Index count, T* out);  // block_rows.cpp

template <class T>
void copy_row(const Matrix& m, Index row, Index col, Index count, T* out) {
  row += m.first_row;
  const Index at = row * m.stride + col;
  if (m.format == Format::nibbles) {
    decode_nibbles(m, at, count, out);
  } else if (m.format == Format::blocks) {
    decode_blocks(m, row, col, count, out);
  } else if (m.format == Format::three_bits) {
    decode_narrow<3>(m, at, count, out);
  } else if (m.format == Format::two_bits) {
    decode_narrow<2>(m, at, count, out);
  } else if (m.format == Format::int8) {
    const float absmax = static_cast<const float*>(m.scales)[row];
    decode_int8(static_cast<const int8_t*>(m.data) + at, absmax, count, out);
  } else {
    with_type(m.format, m.data, [&](auto* data) { convert(data + at, count, out); });
  }
}

// The run as `padded` values of T, zero after `count`: in place if it can be, else in `buffer`.
template <class T>
NT_INLINE const T* read_row(const Matrix& m, Index row, Index col, Index count, Index padded,
                            T* buffer) {
  if (m.format == format_of<T> && count == padded) {
    return static_cast<const T*>(m.data) + row * m.stride + col;
  }
  copy_row(m, row, col, count, buffer);
  if (padded > count) std::fill(buffer + count, buffer + padded, T{});
  return buffer;
}

inline Matrix rows_of(Matrix m, Index first, Index count) {
  m.rows = count;
  if (is_packed(m.format)) {
    m.first_row += first;
  } else {
    with_type(m.format, m.data, [&](auto* data) { m.data = data + first * m.stride; });
  }
  return m;
}

inline void write_row(const Matrix& m, Index row, Index col, Index count, const float* values) {
  with_type(m.format, m.data, [&](auto* data) { convert(values, count, data + row * m.stride + col); });
}

// Short runs a row apart defeat the hardware prefetcher.
NT_INLINE void prefetch_row(const Matrix& m, Index row, Index col, Index count) {
  constexpr int bits_per_value[] = {32, 16, 16, 4, 8, 3, 2};
  if (row >= m.rows) return;
  const auto offset_of = [&](Index at) {
    return m.format == Format::blocks ? block_offset(m, at) : at * bits_per_value[static_cast<int>(m.format)] >> 3;
  };
  const char* start = static_cast<const char*>(m.data) + offset_of((m.first_row + row) * m.stride + col);
  const Index bytes = offset_of(count) + m.block_bytes;
  for (Index offset = 0; offset < bytes; offset += 64) NT_PREFETCH(start + offset);
  NT_PREFETCH(start + bytes);
}

template <class T>
NT_INLINE float dot(const float* a, const T* b, Index count) {
  constexpr int chains = 4;  // hides the latency of fma
  Vec sums[chains] = {splat(0), splat(0), splat(0), splat(0)};
  Index i = 0;
  for (; i + chains * kLanes <= count; i += chains * kLanes) {
    NT_UNROLL for (int c = 0; c < chains; ++c) {
      if (c * kLanes * sizeof(T) % 64 == 0) NT_PREFETCH(b + i + c * kLanes + kBytesAhead / sizeof(T));
      sums[c] = fma(load(a + i + c * kLanes), load(b + i + c * kLanes), sums[c]);
    }
  }
  for (; i < count; i += kLanes) sums[0] = fma(load(a + i, count - i), load(b + i, count - i), sums[0]);
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace nt
