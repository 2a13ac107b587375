// A sum of products with float or packed right operands. Each task unpacks one block of the right
// operand at a time, small enough to stay in the L2 cache, and runs all its rows past it.
#include "panels.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kBlockLines = 768, kBlockCols = 8 * kLanes;  // 192 KB with AVX2
constexpr Index kMaxTaskRows = 1536;
constexpr Index kFewRows = 3;  // up to here, panels cost more to build than they save

struct Problem {
  const Term* terms;
  int count;
  float scale;
  const float* bias;
  const Matrix& out;
};

void finish_row(const Problem& p, Index row, Span cols, const float* sums) {
  with_type(p.out.format, p.out.data, [&](auto* data) {
    auto* out = data + row * p.out.stride + cols.start;
    for (Index i = 0; i < cols.count; i += kLanes) {
      const Index rest = cols.count - i;
      const Vec bias = p.bias ? load(p.bias + cols.start + i, rest) : splat(0);
      store(out + i, fma(load(sums + i), splat(p.scale), bias), rest);
    }
  });
}

template <class Math>
Left read_strip(const Matrix& left, Span rows, Span depth, float* buffer) {
  using Value = typename Math::Value;
  const Index padded = round_up(depth.count, Math::kPerWord);
  if (left.format == format_of<Value> && padded == depth.count) {
    const Value* values = static_cast<const Value*>(left.data);
    return Left::rows_of(values + rows.start * left.stride + depth.start, left.stride);
  }
  Value* values = reinterpret_cast<Value*>(buffer);
  for (Index r = 0; r < rows.count; ++r) {
    read_row(left, rows.start + r, depth.start, depth.count, padded, values + r * padded);
  }
  return Left::rows_of(values, padded);
}

template <class Math>
void multiply_block(const Problem& p, Span rows, Span cols) {
  thread_local Scratch panel_memory, sum_memory, strip_memory;
  const Index width = round_up(cols.count, kLanes);
  float* const panel_data = panel_memory.floats(Panels::size_for(kBlockLines, cols.count));
  float* const sums = sum_memory.floats(rows.count * width);
  float* const strip = strip_memory.floats(kTileRows * kBlockLines);

  for (int t = 0; t < p.count; ++t) {
    const Term& term = p.terms[t];
    const Index total = term.left.cols;
    // Equal pieces, so that none is too shallow to pay for loading its sums.
    const Index pieces = ceil_div(total, kBlockLines * Math::kPerWord);
    const Index step = round_up(ceil_div(total, pieces), 32);
    for (Index k = 0; k < total; k += step) {
      const Span depth{k, std::min(step, total - k)};
      const Index lines = ceil_div(depth.count, Math::kPerWord);
      const Panels panels{panel_data, Panels::stride_for(lines)};
      if (term.transposed) {
        unpack_transposed_panels<Math>(term.right, depth, cols, panels);
      } else {
        unpack_panels<Math>(term.right, depth, cols, panels);
      }
      const bool first = t == 0 && k == 0, last = t + 1 == p.count && k + step >= total;
      for (Index r = 0; r < rows.count; r += kTileRows) {
        const Span tile{rows.start + r, std::min<Index>(kTileRows, rows.count - r)};
        const Index finished = last ? tile.count : 0;
        for (Index i = 0; i < finished; ++i) prefetch_row(p.out, tile.start + i, cols.start, cols.count);
        multiply<Math>(read_strip<Math>(term.left, tile, depth, strip), panels, tile.count, lines,
                       cols.count, {sums + r * width, width}, !first);
        for (Index i = 0; i < finished; ++i) finish_row(p, tile.start + i, cols, sums + (r + i) * width);
      }
    }
  }
}

// How the output is cut does not change the order of any sum, so neither does the thread count.
template <class Math>
int multiply_in_blocks(int threads, const Problem& p) {
  constexpr Index unit = 2 * kLanes;  // a narrower tile has too few sums to hide latency
  const Index rows = p.out.rows, cols = p.out.cols, units = ceil_div(cols, unit);
  const Index col_tasks = std::min(units, round_up(ceil_div(cols, kBlockCols), threads));
  // Rows are cut only where columns leave threads idle: each cut unpacks the operand again.
  const Index wanted_row_tasks = std::max(ceil_div(threads, col_tasks), ceil_div(rows, kMaxTaskRows));
  const Index task_rows = round_up(ceil_div(rows, wanted_row_tasks), kTileRows);
  return parallel_for(threads, col_tasks * ceil_div(rows, task_rows), [&](Index task) {
    const Index row = task / col_tasks * task_rows, part = task % col_tasks;
    const Index col = units * part / col_tasks * unit;
    const Index end = std::min(cols, units * (part + 1) / col_tasks * unit);
    multiply_block<Math>(p, {row, std::min(task_rows, rows - row)}, {col, end - col});
  });
}

// Generation: every right operand is transposed, so each output is a dot product of stored rows.
int multiply_few_rows(int threads, const Problem& p) {
  return parallel_ranges(threads, p.out.cols, kBlockCols, [&](Index first, Index last) {
    thread_local Scratch memory;
    float sums[kFewRows][kBlockCols] = {};
    for (const Term* term = p.terms; term != p.terms + p.count; ++term) {
      const Index depth = term->left.cols;
      float* const buffer = memory.floats((kFewRows + 1) * depth);
      const float* left[kFewRows];
      for (Index r = 0; r < p.out.rows; ++r) {
        left[r] = read_row(term->left, r, 0, depth, depth, buffer + (r + 1) * depth);
      }
      for (Index col = first; col < last; ++col) {
        const float* right = read_row(term->right, col, 0, depth, depth, buffer);
        for (Index r = 0; r < p.out.rows; ++r) sums[r][col - first] += dot(left[r], right, depth);
      }
    }
    for (Index r = 0; r < p.out.rows; ++r) finish_row(p, r, {first, last - first}, sums[r]);
  });
}

}  // namespace
}  // namespace nt

int nt_matmul(int threads, const nt::Term* terms, int32_t count, float scale, const float* bias,
              const nt::Matrix* out) {
  using namespace nt;
  const Problem problem{terms, count, scale, bias, *out};
  const bool transposed = std::all_of(terms, terms + count, [](const Term& t) { return t.transposed; });
  if (out->rows <= kFewRows && transposed) return multiply_few_rows(threads, problem);
#ifdef NT_BF16_DOT
  if (terms[0].left.format == Format::bf16) return multiply_in_blocks<BF16Math>(threads, problem);
#endif
  return multiply_in_blocks<FloatMath>(threads, problem);
}
