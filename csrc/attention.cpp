// Causal attention over packed examples, with grouped heads, a sliding window and soft-capping.
// A task is one example and some heads that share their keys. It holds the scores of a few queries
// at a time, so memory is linear in the length, and the backward pass computes them again. All
// arithmetic is float32.
#include <cmath>
#include <limits>

#include "panels.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kQueryRows = 24;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

Matrix head_of(const Heads& h, Span tokens, Index head) {
  Matrix m{h.format, nullptr, tokens.count, h.width, h.token_stride};
  with_type(h.format, h.data, [&](auto* data) {
    m.data = data + tokens.start * h.token_stride + head * h.head_stride;
  });
  return m;
}

Panels rows_as_panels(const Matrix& m, Span rows, Scratch& memory) {
  const Panels panels{memory.floats(Panels::size_for(rows.count, m.cols)), Panels::stride_for(rows.count)};
  unpack_panels<FloatMath>(m, rows, {0, m.cols}, panels);
  return panels;
}

Panels transpose_as_panels(const Matrix& m, Scratch& memory) {
  const Panels panels{memory.floats(Panels::size_for(m.cols, m.rows)), Panels::stride_for(m.cols)};
  unpack_transposed_panels<FloatMath>(m, {0, m.cols}, {0, m.rows}, panels);
  return panels;
}

Sums sums_for(Index rows, Index cols, Scratch& memory) {
  // An odd number of vectors, so that walking down a column does not stay in one cache set.
  const Index stride = (ceil_div(cols, kLanes) | 1) * kLanes;
  return {memory.floats(rows * stride), stride};
}

Sums rows_as_floats(const Matrix& m, Span rows, Scratch& memory) {
  const Sums floats = sums_for(rows.count, m.cols, memory);
  for (Index r = 0; r < rows.count; ++r) {
    prefetch_row(m, rows.start + kQueryRows + r, 0, m.cols);
    copy_row(m, rows.start + r, 0, m.cols, floats.row(r));
  }
  return floats;
}

void write_rows(const Matrix& m, Span rows, Sums sums) {
  for (Index r = 0; r < rows.count; ++r) write_row(m, rows.start + r, 0, m.cols, sums.row(r));
}

Index tasks_per_example(const Attention& p) { return p.query.heads / p.heads_per_task; }

struct Task {
  const Attention& problem;
  Index slot;  // among the example's tasks
  Span tokens, heads;
  Matrix key, value;

  Task(const Attention& p, Index index) : problem(p), slot(index % tasks_per_example(p)) {
    const Index example = index / tasks_per_example(p);
    tokens = {p.bounds[example], p.bounds[example + 1] - p.bounds[example]};
    heads = {slot * p.heads_per_task, p.heads_per_task};
    const Index group = heads.start / (p.query.heads / p.key.heads);
    key = of(p.key, group);
    value = of(p.value, group);
  }

  Matrix of(const Heads& all, Index head) const { return head_of(all, tokens, head); }

  float* log_sums(Index head) const {
    return problem.log_sums + head * problem.bounds[problem.examples] + tokens.start;
  }

  // Calls work(head, queries, keys) for a few queries at a time.
  template <class Work>
  void for_each_block(Work work) const {
    for (Index head = heads.start; head < heads.start + heads.count; ++head) {
      for (Index start = 0; start < tokens.count; start += kQueryRows) {
        const Span queries{start, std::min(kQueryRows, tokens.count - start)};
        const Index first = first_key(start) / kPanelCols * kPanelCols;
        work(head, queries, Span{first, start + queries.count - first});
      }
    }
  }

  Index first_key(Index position) const {
    return problem.window ? std::max<Index>(0, position + 1 - problem.window) : 0;
  }

  // Turns one query's dot products into logits, masked up to a whole vector.
  void make_logits(float* row, Index position, Span keys) const {
    const Index padded = round_up(keys.count, kLanes);
    const float cap = problem.softcap;
    for (Index i = 0; i < padded; i += kLanes) {
      const Vec logits = load(row + i) * splat(problem.scale);
      store(row + i, cap ? tanh(logits * splat(1 / cap)) * splat(cap) : logits);
    }
    std::fill(row, row + first_key(position) - keys.start, kMasked);
    std::fill(row + position + 1 - keys.start, row + padded, kMasked);
  }
};

// In place. Returns the logarithm of the sum of exponentials.
float softmax(float* row, Index count) {
  Vec largest = splat(kMasked), total = splat(0);
  for (Index i = 0; i < count; i += kLanes) largest = max(largest, load(row + i));
  const float shift = max_of(largest);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp(load(row + i) - splat(shift));
    store(row + i, weight);
    total = total + weight;
  }
  const float sum = sum_of(total);
  for (Index i = 0; i < count; i += kLanes) store(row + i, load(row + i) * splat(1 / sum));
  return shift + std::log(sum);
}

// Turns `logits` into probabilities, and `grads` of probabilities into those of dot products.
void softmax_backward(const Attention& p, float* logits, float* grads, Index count, float log_sum,
                      float mean_grad) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec logit = load(logits + i), probability = exp(logit - splat(log_sum));
    Vec grad = probability * (load(grads + i) - splat(mean_grad)) * splat(p.scale);
    if (p.softcap) {
      const Vec capped = max(splat(-1), logit * splat(1 / p.softcap));  // a masked logit is -inf
      grad = grad * (splat(1) - capped * capped);
    }
    store(logits + i, probability);
    store(grads + i, grad);
  }
}

void forward(const Task& task) {
  thread_local Scratch memory[5];
  const Index length = task.tokens.count;
  const Panels key_columns = transpose_as_panels(task.key, memory[0]);
  const Panels values = rows_as_panels(task.value, {0, length}, memory[1]);
  const Sums scores = sums_for(kQueryRows, length, memory[2]);
  const Sums mixed = sums_for(kQueryRows, task.value.cols, memory[3]);

  task.for_each_block([&](Index head, Span rows, Span keys) {
    const Matrix query = task.of(task.problem.query, head);
    const Sums queries = rows_as_floats(query, rows, memory[4]);
    multiply<FloatMath>(queries.as_left(), key_columns.from(0, keys.start), rows.count,
                        task.key.cols, keys.count, scores, false);
    for (Index r = 0; r < rows.count; ++r) {
      task.make_logits(scores.row(r), rows.start + r, keys);
      task.log_sums(head)[rows.start + r] = softmax(scores.row(r), keys.count);
    }
    multiply<FloatMath>(scores.as_left(), values.from(keys.start, 0), rows.count, keys.count,
                        task.value.cols, mixed, false);
    write_rows(task.of(task.problem.out, head), rows, mixed);
  });
}

void backward(const Task& task, const Heads& grad_out, const Heads& grad_query,
              const Heads& grad_key, const Heads& grad_value) {
  thread_local Scratch memory[13];
  const Index length = task.tokens.count, key_width = task.key.cols, value_width = task.value.cols;
  const Panels key_columns = transpose_as_panels(task.key, memory[0]);
  const Panels value_columns = transpose_as_panels(task.value, memory[1]);
  const Panels key_rows = rows_as_panels(task.key, {0, length}, memory[2]);
  const Sums scores = sums_for(kQueryRows, length, memory[3]);
  const Sums score_grads = sums_for(kQueryRows, length, memory[4]);
  const Sums query_grads = sums_for(kQueryRows, key_width, memory[5]);
  const Sums key_grads = sums_for(length, key_width, memory[6]);
  const Sums value_grads = sums_for(length, value_width, memory[7]);
  std::fill(key_grads.data, key_grads.row(length), 0.0f);
  std::fill(value_grads.data, value_grads.row(length), 0.0f);

  task.for_each_block([&](Index head, Span rows, Span keys) {
    const Matrix query = task.of(task.problem.query, head);
    const Sums queries = rows_as_floats(query, rows, memory[8]);
    const Sums outs = rows_as_floats(task.of(task.problem.out, head), rows, memory[9]);
    const Sums out_grads = rows_as_floats(task.of(grad_out, head), rows, memory[10]);
    multiply<FloatMath>(queries.as_left(), key_columns.from(0, keys.start), rows.count, key_width,
                        keys.count, scores, false);
    multiply<FloatMath>(out_grads.as_left(), value_columns.from(0, keys.start), rows.count,
                        value_width, keys.count, score_grads, false);
    for (Index r = 0; r < rows.count; ++r) {
      task.make_logits(scores.row(r), rows.start + r, keys);
      softmax_backward(task.problem, scores.row(r), score_grads.row(r), keys.count,
                       task.log_sums(head)[rows.start + r],
                       dot(outs.row(r), out_grads.row(r), value_width));
    }
    multiply<FloatMath>(score_grads.as_left(), key_rows.from(keys.start, 0), rows.count, keys.count,
                        key_width, query_grads, false);
    write_rows(task.of(grad_query, head), rows, query_grads);
    const Panels query_rows = rows_as_panels(query, rows, memory[11]);
    const Panels out_grad_rows = rows_as_panels(task.of(grad_out, head), rows, memory[12]);
    multiply<FloatMath>(score_grads.as_left().transposed(), query_rows, keys.count, rows.count,
                        key_width, key_grads.from(keys.start), true);
    multiply<FloatMath>(scores.as_left().transposed(), out_grad_rows, keys.count, rows.count,
                        value_width, value_grads.from(keys.start), true);
  });
  write_rows(task.of(grad_key, task.slot), {0, length}, key_grads);
  write_rows(task.of(grad_value, task.slot), {0, length}, value_grads);
}

}  // namespace
}  // namespace nt

using namespace nt;

int nt_attention(int threads, const Attention* problem) {
  return parallel_for(threads, problem->examples * tasks_per_example(*problem),
                      [&](Index index) { forward(Task(*problem, index)); });
}

int nt_attention_backward(int threads, const Attention* problem, const Heads* grad_out,
                          const Heads* grad_query, const Heads* grad_key, const Heads* grad_value) {
  return parallel_for(threads, problem->examples * tasks_per_example(*problem), [&](Index index) {
    backward(Task(*problem, index), *grad_out, *grad_query, *grad_key, *grad_value);
  });
}
