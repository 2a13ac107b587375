// A whole block in one call each way. It only chains the other kernels, so it gives their very bits,
// unless it has `narrow_gates`.
// It spares Python and autograd a dozen turns with cold caches, and reuses memory that is warm.
#include <vector>

#include "rows.h"
#include "threads.h"

namespace nt {
namespace {

// With no memory, it only counts.
struct Arena {
  void* memory;
  Index used = 0;

  Matrix take(Format format, Index rows, Index cols) {
    const Matrix m{format, memory ? static_cast<char*>(memory) + used : nullptr, rows, cols, cols};
    used += round_up(rows * cols * (format == Format::f32 ? 4 : 2), 64);
    return m;
  }
};

Heads as_heads(const Matrix& m, Index width) { return {m.format, m.data, m.cols / width, width, m.stride, width}; }

class Pass {
 public:
  Pass(int threads, const DecoderBlock& block) : kept{block.kept}, work{block.work}, threads(threads), b(block) {}

  int forward(const Matrix& out) {
    const Attention attention = attention_problem();
    return nt_rms_norm(threads, &b.x, b.first_gain, b.first_eps, &thin[0]) ||
           project(b.into_attention, thin[0], narrows[0], {query, key, value}) || turn(query, key, false) ||
           nt_attention(threads, &attention) || project(b.from_attention, mixed, narrows[1], {middle}) ||
           nt_add(threads, &b.x, &middle) || nt_rms_norm(threads, &middle, b.second_gain, b.second_eps, &thin[0]) ||
           project(b.into_gate, thin[0], narrows[2], {gate, up}) ||
           nt_gate(threads, b.activation, nullptr, &gate, &up, &wide[0]) ||
           project(b.from_gate, wide[0], narrows[3], {out}) || nt_add(threads, &middle, &out);
  }

  // Leaves the gradient of `middle` in `grad_x`.
  int gate_backward(const Matrix& grad, const Matrix& grad_x) {
    return (narrows[3].cols && nt_gate(threads, b.activation, nullptr, &gate, &up, &wide[0])) ||
           project(b.from_gate, wide[0], narrows[3], {grad}, true, &wide[1]) ||
           nt_gate_backward(threads, b.activation, nullptr, &wide[1], &gate, &up, &wide[1], &wide[0]) ||
           nt_rms_norm(threads, &middle, b.second_gain, b.second_eps, &thin[0]) ||
           project(b.into_gate, thin[0], narrows[2], {wide[1], wide[0]}, true, &thin[1]) ||
           nt_rms_norm_backward(threads, &thin[1], &middle, b.second_gain, b.second_eps, &grad_x) ||
           nt_add(threads, &grad, &grad_x);
  }

  int attention_backward(const Matrix& grad_x, bool wants_grad_x) {
    const Attention attention = attention_problem();
    const Heads outs = as_heads(grad_mixed, width), queries = as_heads(grad_query, width);
    const Heads keys = as_heads(shares_keys ? grad_key : key_parts, width);
    const Heads values = as_heads(shares_keys ? grad_value : value_parts, width);
    return project(b.from_attention, mixed, narrows[1], {grad_x}, true, &grad_mixed) ||
           nt_attention_backward(threads, &attention, &outs, &queries, &keys, &values) ||
           (!shares_keys && (sum_groups(key_parts, grad_key) || sum_groups(value_parts, grad_value))) ||
           turn(grad_query, grad_key, true) || nt_rms_norm(threads, &b.x, b.first_gain, b.first_eps, &thin[0]) ||
           project(b.into_attention, thin[0], narrows[0], {grad_query, grad_key, grad_value}, true,
                   wants_grad_x ? &thin[1] : nullptr) ||
           (wants_grad_x && (nt_rms_norm_backward(threads, &thin[1], &b.x, b.first_gain, b.first_eps, &thin[1]) ||
                             nt_add(threads, &thin[1], &grad_x)));
  }

  Index kept_size() const { return kept.used; }
  Index work_size() const { return std::max(work.used, after_gate.used); }

 private:
  Matrix rows_in(Arena& arena, Index cols) { return arena.take(b.x.format, b.x.rows, cols); }

  Matrix narrow_of(const Projections& group) {
    Index ranks = 0;
    for (Index i = 0; i < group.count; ++i) ranks += group.each[i].down.rows;
    return kept.take(b.x.format == Format::f16 ? Format::f32 : b.x.format, b.x.rows, ranks);
  }

  int project(Projections group, const Matrix& x, const Matrix& narrow, std::initializer_list<Matrix> outs,
              bool backward = false, const Matrix* grad_x = nullptr) {
    std::vector<Projection> each(group.each, group.each + group.count);
    for (Index i = 0; i < group.count; ++i) each[i].out = outs.begin()[i];
    group = {each.data(), group.count, group.scale, x, narrow};
    return backward ? nt_project_backward(threads, &group, grad_x) : nt_project(threads, &group);
  }

  int turn(const Matrix& first, const Matrix& second, bool backward) {
    return nt_rotary(threads, &first, &b.cos, &b.sin, backward, &first) ||
           nt_rotary(threads, &second, &b.cos, &b.sin, backward, &second);
  }

  Attention attention_problem() const {
    Attention problem = b.attention;
    problem.query = as_heads(query, width);
    problem.key = as_heads(key, width);
    problem.value = as_heads(value, width);
    problem.out = as_heads(mixed, width);
    problem.log_sums = static_cast<float*>(log_sums.data);
    return problem;
  }

  // Adds up the heads that share a key head.
  int sum_groups(const Matrix& parts, const Matrix& out) {
    const Index group = parts.cols / out.cols;
    return parallel_ranges(threads, out.rows, 32, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        for (Index col = 0; col < out.cols; col += width) {
          float* const sums = static_cast<float*>(parts.data) + row * parts.stride + col * group;
          for (Index head = 1; head < group; ++head) {
            for (Index i = 0; i < width; ++i) sums[i] += sums[head * width + i];
          }
          write_row(out, row, col, width, sums);
        }
      }
    });
  }

  Arena kept, work;
  const int threads;
  const DecoderBlock& b;
  const Index width = b.cos.cols, query_cols = b.into_attention.each[0].weight.rows;
  const Index key_cols = b.into_attention.each[1].weight.rows, inner = b.into_gate.each[0].weight.rows;
  const bool shares_keys = b.attention.heads_per_task * key_cols == query_cols;

  const Matrix query = rows_in(kept, query_cols), key = rows_in(kept, key_cols), value = rows_in(kept, key_cols);
  const Matrix mixed = rows_in(kept, query_cols), log_sums = kept.take(Format::f32, query_cols / width, b.x.rows);
  const Matrix middle = rows_in(kept, b.x.cols);
  const Matrix gate = kept.take(b.narrow_gates ? Format::bf16 : b.x.format, b.x.rows, inner);
  const Matrix up = kept.take(gate.format, b.x.rows, inner);
  const Matrix narrows[4] = {narrow_of(b.into_attention), narrow_of(b.from_attention), narrow_of(b.into_gate),
                             narrow_of(b.from_gate)};

  const Matrix thin[2] = {rows_in(work, b.x.cols), rows_in(work, b.x.cols)};
  Arena after_gate = work;  // the attention's gradients take the place of the gate's
  const Matrix wide[2] = {rows_in(work, inner), rows_in(work, inner)};
  const Matrix grad_mixed = rows_in(after_gate, query_cols), grad_query = rows_in(after_gate, query_cols);
  const Matrix grad_key = rows_in(after_gate, key_cols), grad_value = rows_in(after_gate, key_cols);
  const Matrix key_parts = after_gate.take(Format::f32, b.x.rows, shares_keys ? 0 : query_cols);
  const Matrix value_parts = after_gate.take(Format::f32, b.x.rows, key_parts.cols);
};

}  // namespace
}  // namespace nt

using namespace nt;

int nt_decoder_block_room(int threads, const DecoderBlock* block, Index* sizes) {
  const Pass pass(threads, *block);
  sizes[0] = pass.kept_size();
  sizes[1] = pass.work_size();
  return 0;
}

int nt_decoder_block(int threads, const DecoderBlock* block, const Matrix* out) try {
  return Pass(threads, *block).forward(*out);
} catch (const std::bad_alloc&) {
  return 1;
}

int nt_decoder_block_backward(int threads, const DecoderBlock* block, const Matrix* grad, const Matrix* grad_x,
                              int32_t wants_grad_x) try {
  Pass pass(threads, *block);
  return pass.gate_backward(*grad, *grad_x) || pass.attention_backward(*grad_x, wants_grad_x);
} catch (const std::bad_alloc&) {
  return 1;
}
