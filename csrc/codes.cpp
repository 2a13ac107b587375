// Integer dot products straight from the stored codes, for decoding. kernels/cpu_codes.py has the
// arithmetic. Unless they are `in_order`, a group's words are in turn the even and the odd columns of
// eight, as nibbles pair them.
// Integer sums are exact and groups are added in order, so no row depends on the rows beside it.
#include "codes.h"

#include <cmath>

#include "threads.h"

namespace nt::codes {
namespace {

constexpr Index kChunkGroups = kLanes / 4;  // in one vector of a row's nibbles
constexpr Index kUpRows = 16;

// Writes a piece's words, and returns each group's scale: the least that `stored_as` leaves as it is.
template <class Stored>
NT_INLINE Vec round_piece(const Matrix& m, Index row, Index col, int levels, int offset, bool in_order, Stored stored_as,
                          float* words) {
  alignas(64) float buffer[kPiece];
  const float* const values = read_row(m, row, col, std::min(kPiece, m.cols - col), kPiece, buffer);
  Vec v[kGroup / kLanes][kLanes], largest = splat(1e-20f), not_finite = splat(0);
  for (Index part = 0; part < kGroup / kLanes; ++part) {
    NT_UNROLL for (int lane = 0; lane < kLanes; ++lane) v[part][lane] = load(values + lane * kGroup + part * kLanes);
    transpose(v[part]);
    NT_UNROLL for (const Vec& each : v[part]) {
      largest = max(largest, abs(each));
      not_finite = not_finite + (each - each);
    }
  }
  const Vec scale = stored_as(largest * splat(1.0f / levels)), factor = splat(1) / scale;
  NT_UNROLL for (int word = 0; word < kGroupWords; ++word) {
    const auto byte = [&](int j) {  // adding 1.5 * 2^23 leaves the rounded value in the low bits
      const int at = in_order ? 4 * word + j : word / 2 * 8 + word % 2 + 2 * j;
      return and_words(fma(v[at / kLanes][at % kLanes], factor, splat(0x1.8p23f + offset)), splat_word(255));
    };
    const Vec low = add_words(byte(0), shift_words<8>(byte(1)));
    store(words + word * kLanes, add_words(low, add_words(shift_words<16>(byte(2)), shift_words<24>(byte(3)))));
  }
  return scale + not_finite;
}

// The rows' first pieces lie together, then their second ones, and so on.
void round_input(const Matrix& x, Index row, bool in_order, float* pieces) {
  for (Index col = 0; col < x.cols; col += kPiece) {
    float* const piece = pieces + (col / kPiece * x.rows + row) * kPieceSize;
    store(piece + kScales, round_piece(x, row, col, 127, 0, in_order, [](Vec scale) { return scale; }, piece));
    Vec halves[2] = {splat(0), splat(0)};
    NT_UNROLL for (int word = 0; word < kGroupWords; ++word) {
      halves[word / 4] = dot_word(splat_word(0x01010101), load(piece + word * kLanes), halves[word / 4]);
    }
    const Vec sum = add_words(halves[0], halves[1]);
    store(piece + kStarts, multiply_words(sum, splat_word(0u - kOffset)));
    store(piece + kSums, words_to_floats(sum));
    NT_UNROLL for (int i = 0; i < 2; ++i) store(piece + kSums + (i + 1) * kLanes, words_to_floats(halves[i]));
  }
}

BF16* scales_of(const Codes& codes, Index strip) {
  return static_cast<BF16*>(codes.scales) + strip * (codes.cols / codes.group) * kLanes;
}

float* words_of(const Codes& codes, Index strip) {
  return static_cast<float*>(codes.data) + strip * (codes.cols / kGroup) * kGroupSize;
}

void round_weights(const Matrix& source, Index strip, const Codes& codes) {
  const auto up_to_bf16 = [](Vec scale) { return and_words(add_words(scale, splat_word(0xffff)), splat_word(0xffff0000)); };
  alignas(64) float pieces[kLanes][kPieceSize] = {};
  for (Index col = 0; col < codes.cols; col += kPiece) {
    for (Index i = 0, row = strip * kLanes; i < kLanes && row < codes.rows; ++i, ++row) {
      store(pieces[i] + kStarts, round_piece(source, row, col, kLevels, kOffset, codes.in_order, up_to_bf16, pieces[i]));
    }
    for (Index word = 0; word <= kGroupWords; ++word) {  // and then the scales
      Vec v[kLanes];
      NT_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = load(pieces[i] + word * kLanes);
      transpose(v);
      for (Index i = 0, group = col / kGroup; i < kLanes && group < codes.cols / kGroup; ++i, ++group) {
        if (word == kGroupWords) {
          store(scales_of(codes, strip) + group * kLanes, v[i]);
        } else {
          store(words_of(codes, strip) + group * kGroupSize + word * kLanes, v[i]);
        }
      }
    }
  }
}

void copy_scales(const Matrix& source, Index strip, const Codes& codes) {
  for (Index col = 0; col < codes.cols; col += codes.group) {
    float scales[kLanes] = {};
    for (Index i = 0, row = strip * kLanes; i < kLanes && row < codes.rows; ++i, ++row) {
      scales[i] = block_scale(source, (row * codes.cols + col) >> source.block_shift);
    }
    store(scales_of(codes, strip) + col / codes.group * kLanes, load(scales) * splat(1.0f / kLevels));
  }
}

// A strip of stored nibbles.
struct Nibbles {
  const uint8_t* bytes;
  Index stride;
  Vec levels;

  Nibbles(const Codes& codes, Index strip) : stride(codes.cols / 2), levels(load_words(codes.levels)) {
    bytes = readable_strip(codes, strip, stride, round_up(stride, sizeof(Vec)));
  }

  // Calls use(group, its eight words) for the groups of one chunk. A later strip is fetched meanwhile.
  template <class Use>
  NT_INLINE void for_each_group(Index first, Index end, Index strips_ahead, Use use) const {
    const uint8_t *const start = bytes + first * (kGroup / 2), *const later = bytes + (strips_ahead * stride + first * (kGroup / 2)) * kLanes;
    Vec v[kLanes];
    NT_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = load_words(start + i * stride);
    transpose(v);
    NT_UNROLL for (int g = 0; g < kChunkGroups; ++g) {
      if (first + g == end) break;
      NT_UNROLL for (int offset = 0; offset < kLanes * kGroup / 2; offset += 64) NT_PREFETCH_FAR(later + g * kLanes * kGroup / 2 + offset);
      Vec words[kGroupWords];
      NT_UNROLL for (int i = 0; i < 4; ++i) {
        words[2 * i] = look_up_bytes(levels, and_words(shift_words_down<4>(v[4 * g + i]), splat_word(0x0f0f0f0f)));
        words[2 * i + 1] = look_up_bytes(levels, and_words(v[4 * g + i], splat_word(0x0f0f0f0f)));
      }
      use(first + g, words);
    }
  }
};

NT_INLINE Vec add_group(Vec sum, Vec weight_scale, const float* input, Vec total) {
  return fma(words_to_floats(sum), weight_scale * splat(input[kScales]), total);
}

// One input row, for which the codes go from memory to the sums in registers.
Vec multiply_one_row(const Codes& codes, Index strip, const float* pieces) {
  const BF16* const scales = scales_of(codes, strip);
  const Index groups = codes.cols / kGroup, shift = codes.group > kGroup;
  Vec total = splat(0);
  const auto add = [&](size_t group, const Vec* words) {
    const float* const input = pieces + group / kLanes * kPieceSize + group % kLanes;
    Vec sum = splat(input[kStarts]);
    NT_UNROLL for (int word = 0; word < kGroupWords; ++word) sum = dot_word(words[word], splat(input[word * kLanes]), sum);
    NT_PREFETCH(scales + ((group >> shift) + 32) * kLanes);
    total = add_group(sum, load(scales + (group >> shift) * kLanes), input, total);
  };
  if (codes.bits == 4) {
    const Nibbles nibbles(codes, strip);
    for (Index group = 0; group < groups; group += kChunkGroups) nibbles.for_each_group(group, groups, 1, add);
    return total;
  }
  const float* stored = words_of(codes, strip);
  for (Index group = 0; group < groups; ++group, stored += kGroupSize) {
    Vec words[kGroupWords];
    NT_UNROLL for (int word = 0; word < kGroupWords; ++word) {
      NT_PREFETCH(stored + word * kLanes + kBytesAhead / 2);
      words[word] = load(stored + word * kLanes);
    }
    add(group, words);
  }
  return total;
}

// One piece of neighbouring strips.
struct Panel {
  const float* words[kStripsAtOnce];
  alignas(64) float scales[kStripsAtOnce][kLanes][kLanes];
  Index groups;
};

template <int Rows, int Strips>
void multiply_tile(const Panel& panel, const float* pieces, Totals* totals) {
  for (Index group = 0; group < panel.groups; ++group) {
    const float* const input = pieces + group;
    Vec sums[Rows][Strips];
    NT_UNROLL for (int r = 0; r < Rows; ++r) {
      NT_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = splat(input[r * kPieceSize + kStarts]);
    }
    NT_UNROLL for (int word = 0; word < kGroupWords; ++word) {
      Vec weights[Strips];
      NT_UNROLL for (int s = 0; s < Strips; ++s) weights[s] = load(panel.words[s] + group * kGroupSize + word * kLanes);
      NT_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec bytes = splat(input[r * kPieceSize + word * kLanes]);
        NT_UNROLL for (int s = 0; s < Strips; ++s) sums[r][s] = dot_word(weights[s], bytes, sums[r][s]);
      }
    }
    NT_UNROLL for (int s = 0; s < Strips; ++s) {
      const Vec scale = load(panel.scales[s][group]);
      NT_UNROLL for (int r = 0; r < Rows; ++r) totals[r][s] = add_group(sums[r][s], scale, input + r * kPieceSize, totals[r][s]);
    }
  }
}

template <int Strips, int Rows = kRowsAtOnce>
void multiply_panel(const Panel& panel, const float* pieces, Index rows, Totals* totals) {
  for (; rows >= Rows; rows -= Rows, pieces += Rows * kPieceSize, totals += Rows) multiply_tile<Rows, Strips>(panel, pieces, totals);
  if constexpr (Rows > 1) multiply_panel<Strips, Rows / 2>(panel, pieces, rows, totals);
}

// Several input rows, which share the bytes that a piece of the codes is turned into.
void multiply_rows(const Codes& codes, Index strip, Index strips, const float* pieces, Index rows, Totals* totals) {
  alignas(64) float decoded[kStripsAtOnce][kLanes * kGroupSize];
  const Index groups = codes.cols / kGroup, shift = codes.group > kGroup;
  std::fill_n(*totals, rows * kStripsAtOnce, splat(0));
  for (Index first = 0; first < groups; first += kLanes, pieces += rows * kPieceSize) {
    Panel panel;
    panel.groups = std::min<Index>(kLanes, groups - first);
    for (Index s = 0; s < strips; ++s) {
      const BF16* const scales = scales_of(codes, strip + s);
      for (Index g = 0; g < panel.groups; ++g) store(panel.scales[s][g], load(scales + ((first + g) >> shift) * kLanes));
      panel.words[s] = codes.bits == 4 ? decoded[s] : words_of(codes, strip + s) + first * kGroupSize;
      if (codes.bits != 4) continue;
      const Nibbles nibbles(codes, strip + s);
      for (Index group = first; group < first + panel.groups; group += kChunkGroups) {
        nibbles.for_each_group(group, groups, kStripsAtOnce, [&](Index each, const Vec* words) {
          NT_UNROLL for (int word = 0; word < kGroupWords; ++word) store(decoded[s] + (each - first) * kGroupSize + word * kLanes, words[word]);
        });
      }
    }
    strips == 1 ? multiply_panel<1>(panel, pieces, rows, totals) : multiply_panel<kStripsAtOnce>(panel, pieces, rows, totals);
  }
}

struct Input {
  const float *pieces, *narrow;
  Index rows, ranks;
};

struct Task {
  const CodeProjection* projection;
  Index first_rank, first, last;  // the last two are strips

  // Adds the update and the bias to a strip's totals, and stores them.
  void finish(const Input& input, Index strip, Index row, Vec total) const {
    const CodeProjection& p = *projection;
    const Index col = strip * kLanes, available = p.weight.rows - col;
    const float* const narrow = input.narrow + row * input.ranks + first_rank;
    for (Index k = 0; k < p.rank; ++k) total = fma(splat(narrow[k]), load(up_of(strip) + k * kUpRows), total);
    if (p.bias) total = total + load(p.bias + col, available);
    store(static_cast<float*>(p.out.data) + row * p.out.stride + col, total, available);
  }

  const BF16* up_of(Index strip) const {
    const Index col = strip * kLanes;
    return static_cast<const BF16*>(projection->up) + col / kUpRows * projection->rank * kUpRows + col % kUpRows;
  }

  void run(const Input& input) const {
    thread_local Scratch memory;
    Totals* const totals = reinterpret_cast<Totals*>(memory.floats(input.rows * kStripsAtOnce * kLanes));
    for (Index strip = first; strip < last; strip += kStripsAtOnce) {
      const Index strips = std::min<Index>(kStripsAtOnce, last - strip);
      for (Index k = 0; k < projection->rank * strips; k += 2) NT_PREFETCH(up_of(strip) + k * kUpRows);
      if (projection->weight.block_type) {
        multiply_blocks(projection->weight, strip, strips, input.pieces, input.rows, totals);
      } else if (input.rows > 1) {
        multiply_rows(projection->weight, strip, strips, input.pieces, input.rows, totals);
      } else {
        for (Index s = 0; s < strips; ++s) totals[0][s] = multiply_one_row(projection->weight, strip + s, input.pieces);
      }
      for (Index row = 0; row < input.rows; ++row) {
        for (Index s = 0; s < strips; ++s) finish(input, strip + s, row, totals[row][s]);
      }
    }
  }
};

int multiply(int threads, const CodeProjection* each, Index count, const Input& input) {
  Index left = 0, rank = 0;
  for (Index i = 0; i < count; ++i) left += ceil_div(each[i].weight.rows, kLanes);
  std::vector<Task> tasks;
  tasks.reserve(16 * threads);
  for (const CodeProjection* p = each; p < each + count; rank += p->rank, ++p) {
    for (Index first = 0, strips = ceil_div(p->weight.rows, kLanes); first < strips; first = tasks.back().last) {
      // They shrink towards the end, so that the threads finish together.
      const Index size = round_up(ceil_div(left, 2 * threads), kStripsAtOnce);
      tasks.push_back({p, rank, first, std::min(first + size, strips)});
      left -= tasks.back().last - first;
    }
  }
  return parallel_for(threads, tasks.size(), [&](Index i) { tasks[i].run(input); });
}

}  // namespace
}  // namespace nt::codes

using namespace nt;
using namespace nt::codes;

int nt_make_codes(int threads, const Matrix* source, const Codes* codes) {
  for (int i = 0; codes->bits == 4 && i < 64; ++i) {
    codes->levels[i] = static_cast<uint8_t>(std::lround(source->codebook[i % 16] * kLevels) + kOffset);
  }
  return parallel_ranges(threads, ceil_div(codes->rows, kLanes), 16, [&](Index first, Index last) {
    for (Index strip = first; strip < last; ++strip) (codes->bits == 4 ? copy_scales : round_weights)(*source, strip, *codes);
  });
}

int nt_project_codes(int threads, const CodeProjections* group) try {
  thread_local Scratch memory[2];
  const Matrix& x = group->x;
  const Index ranks = group->downs.rows;
  float* const pieces = memory[0].floats(x.rows * ceil_div(x.cols, kPiece) * kPieceSize);
  float* const narrow = memory[1].floats(x.rows * ranks);
  const Input input{pieces, narrow, x.rows, ranks};
  const CodeProjection downs{group->downs, nullptr, 0, nullptr, {Format::f32, narrow, x.rows, ranks, ranks}};
  const auto round_rows = [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) round_input(x, row, group->each->weight.in_order, pieces);
  };
  return parallel_ranges(threads, x.rows, 8, round_rows) || (ranks && multiply(threads, &downs, 1, input)) ||
         multiply(threads, group->each, group->count, input);
} catch (const std::bad_alloc&) {
  return 1;
}
