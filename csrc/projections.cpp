// Frozen weights with low-rank updates that read one input, forward and backward. The `down`
// factors are stacked, so the input is read once for all the updates and its gradient written once.
#include "matmul.h"
#include "rows.h"
#include "threads.h"

namespace nt {
namespace {

Matrix floats(Index rows, Index cols, Scratch& memory) {
  return {Format::f32, memory.floats(rows * cols), rows, cols, cols};
}

// These two take a float32 matrix.
float* row_of(const Matrix& m, Index row) { return static_cast<float*>(m.data) + row * m.stride; }

Matrix columns(const Matrix& m, Index start, Index count) {
  return {m.format, row_of(m, 0) + start, m.rows, count, m.stride};
}

// out = narrow.T @ wide
Product summed_over_rows(const Matrix& narrow, const Matrix& wide, const Matrix& out) {
  return {{{narrow, wide, false}}, out, 1, nullptr, true};
}

void write_transposed(const float* values, Index stride, const Matrix& out) {
  with_type(out.format, out.data, [&](auto* data) {
    for (Index row = 0; row < out.rows; row += kLanes) {
      for (Index col = 0; col < out.cols; col += kLanes) {
        Vec block[kLanes];
        for (Index i = 0; i < kLanes; ++i) {
          block[i] = col + i < out.cols ? load(values + (col + i) * stride + row, out.rows - row) : splat(0);
        }
        transpose(block);
        for (Index i = 0; i < kLanes && row + i < out.rows; ++i) {
          store(data + (row + i) * out.stride + col, block[i], out.cols - col);
        }
      }
    }
  });
}

// Calls work(projection, first) for each one with an update, whose ranks start at `first`.
template <class Work>
void for_each_update(const Projections& p, Work work) {
  Index first = 0;
  for (const Projection* each = p.each; each != p.each + p.count; first += each->down.rows, ++each) {
    if (each->down.rows) work(*each, first);
  }
}

Matrix stacked_downs(const Projections& p) {
  thread_local Scratch memory;
  const Matrix stacked = floats(p.narrow.cols, p.x.cols, memory);
  for_each_update(p, [&](const Projection& each, Index first) {
    for (Index r = 0; r < each.down.rows; ++r) {
      copy_row(each.down, r, 0, p.x.cols, row_of(stacked, first + r));
    }
  });
  return stacked;
}

}  // namespace
}  // namespace nt

using namespace nt;

int nt_project(int threads, const Projections* group) try {
  const Projections& p = *group;
  std::vector<Product> outs;
  for (Index i = 0; i < p.count; ++i) {
    outs.push_back({{{p.x, p.each[i].weight, true}}, p.each[i].out, 1, p.each[i].bias});
  }
  if (p.narrow.cols) {
    const Product narrow{{{p.x, stacked_downs(p), true}}, p.narrow, p.scale};
    if (multiply_all(threads, {narrow})) return 1;
  }
  for_each_update(p, [&](const Projection& each, Index first) {
    outs[&each - p.each].terms.push_back({columns(p.narrow, first, each.down.rows), each.up, true});
  });
  return multiply_all(threads, outs);
} catch (const std::bad_alloc&) {
  return 1;
}

int nt_project_backward(int threads, const Projections* group, const Matrix* grad_x) try {
  thread_local Scratch memory[3];
  const Projections& p = *group;
  const Index ranks = p.narrow.cols;
  Index widest = 0;
  for_each_update(p, [&](const Projection& each, Index) { widest = std::max(widest, each.out.cols); });
  const Matrix grad_narrow = floats(p.narrow.rows, ranks, memory[0]);
  const Matrix grad_downs = floats(ranks, p.x.cols, memory[1]);
  const Matrix grad_ups = floats(ranks, widest, memory[2]);  // transposed

  std::vector<Product> narrows, rest;
  if (grad_x) {
    Product input{{}, *grad_x};
    for (Index i = 0; i < p.count; ++i) input.terms.push_back({p.each[i].out, p.each[i].weight, false});
    if (ranks) input.terms.push_back({grad_narrow, stacked_downs(p), false});
    rest.push_back(input);
  }
  if (ranks) rest.push_back(summed_over_rows(grad_narrow, p.x, grad_downs));
  for_each_update(p, [&](const Projection& each, Index first) {
    const Index rank = each.down.rows;
    narrows.push_back({{{each.out, each.up, false}}, columns(grad_narrow, first, rank), p.scale});
    const Matrix grad_up{Format::f32, row_of(grad_ups, first), rank, each.out.cols, widest};
    rest.push_back(summed_over_rows(columns(p.narrow, first, rank), each.out, grad_up));
  });
  if (multiply_all(threads, narrows) || multiply_all(threads, rest)) return 1;

  for_each_update(p, [&](const Projection& each, Index first) {
    const Index rank = each.down.rows;
    for (Index r = 0; r < rank; ++r) write_row(each.grad_down, r, 0, p.x.cols, row_of(grad_downs, first + r));
    write_transposed(row_of(grad_ups, first), widest, each.grad_up);
  });
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
