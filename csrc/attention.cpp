// Attention over packed examples, with grouped heads, a sliding window, soft-capping and dropout.
// A task is one example and some heads that share their keys. It holds the scores of one block of
// queries and keys at a time, so memory is linear in the length, and the backward pass computes
// them again. An example may begin with tokens of the one before it, whose keys it then copies
// together with its own.
// Scores and sums are float32. Operands are too, unless the CPU multiplies BF16.
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "dropout.h"
#include "panels.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kFewestQueries = 24, kMostQueries = 96, kKeysAtOnce = 256;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

Matrix head_of(const Heads& h, Span tokens, Index head) {
  Matrix m{h.format, nullptr, tokens.count, h.width, h.token_stride};
  with_type(h.format, h.data, [&](auto* data) {
    m.data = data + tokens.start * h.token_stride + head * h.head_stride;
  });
  return m;
}

template <class Math>
Panels rows_as_panels(const Matrix& m, Span rows, Scratch& memory) {
  const Index lines = lines_for<Math>(rows.count);
  const Panels panels{memory.floats(Panels::size_for(lines, m.cols)), Panels::stride_for(lines)};
  unpack_panels<Math>(m, rows, {0, m.cols}, panels);
  return panels;
}

template <class Math>
Panels transpose_as_panels(const Matrix& m, Scratch& memory) {
  const Index lines = lines_for<Math>(m.cols);
  const Panels panels{memory.floats(Panels::size_for(lines, m.rows)), Panels::stride_for(lines)};
  unpack_transposed_panels<Math>(m, {0, m.cols}, {0, m.rows}, panels);
  return panels;
}

Sums sums_for(Index rows, Index cols, Scratch& memory) {
  // An odd number of vectors, so that walking down a column does not stay in one cache set.
  const Index stride = (ceil_div(cols, kLanes) | 1) * kLanes;
  return {memory.floats(rows * stride), stride};
}

Sums zeros_for(Index rows, Index cols, Scratch& memory) {
  const Sums sums = sums_for(rows, cols, memory);
  std::fill(sums.data, sums.row(rows), 0.0f);
  return sums;
}

// A copy, since the rows of one head lie far apart. Each row of the result holds `Value`s.
template <class Value>
Sums copy_rows(const Matrix& m, Span rows, Scratch& memory) {
  const Sums copy = sums_for(rows.count, m.cols + 1, memory);
  for (Index r = 0; r < rows.count; ++r) {
    Value* const values = reinterpret_cast<Value*>(copy.row(r));
    prefetch_row(m, rows.start + rows.count + r, 0, m.cols);
    copy_row(m, rows.start + r, 0, m.cols, values);
    values[m.cols] = Value{};  // completes the last word
  }
  return copy;
}

void write_rows(const Matrix& m, Span rows, Sums sums) {
  for (Index r = 0; r < rows.count; ++r) write_row(m, rows.start + r, 0, m.cols, sums.row(r));
}

void scale_row(float* row, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) store(row + i, load(row + i) * splat(factor));
}

Index tasks_per_example(const Attention& p) { return p.query.heads / p.heads_per_task; }

Index shared_by(const Attention& p, Index example) { return p.shared && example < p.examples ? p.shared[example] : 0; }

struct Task {
  const Attention& problem;
  Index example, slot;  // the latter among the example's tasks
  Index before;  // tokens that it shares with the example before
  Span tokens, heads;  // its own tokens, which are the queries
  Matrix key, value;  // of all its tokens

  Task(const Attention& p, Index index)
      : problem(p), example(index / tasks_per_example(p)), slot(index % tasks_per_example(p)), before(shared_by(p, example)) {
    thread_local Scratch memory[2];
    tokens = {p.bounds[example], p.bounds[example + 1] - p.bounds[example]};
    heads = {slot * p.heads_per_task, p.heads_per_task};
    const Index group = heads.start / (p.query.heads / p.key.heads);
    key = before ? gathered(p.key, group, memory[0]) : of(p.key, group);
    value = before ? gathered(p.value, group, memory[1]) : of(p.value, group);
  }

  // Calls work(position in the example, token of the row), for its shared tokens and its own.
  template <class Work>
  void for_tokens(Work work) const {
    for (Index owner = example, end = before + tokens.count; end > 0; --owner) {
      for (const Index first = shared_by(problem, owner); end > first; --end) {
        work(end - 1, problem.bounds[owner] + end - 1 - first);
      }
    }
  }

  Matrix gathered(const Heads& all, Index head, Scratch& memory) const {
    const Index rows = before + tokens.count;
    const Matrix copy{all.format, memory.floats(rows * all.width), rows, all.width, all.width};
    with_type(all.format, all.data, [&](auto* data) {
      for_tokens([&](Index position, Index token) {
        std::copy_n(data + token * all.token_stride + head * all.head_stride, all.width,
                    static_cast<decltype(data)>(copy.data) + position * all.width);
      });
    });
    return copy;
  }

  Matrix of(const Heads& all, Index head) const { return head_of(all, tokens, head); }

  float* log_sums(Index head) const {
    return problem.log_sums + head * problem.bounds[problem.examples] + tokens.start;
  }

  // Calls work(head, queries). Taller blocks reuse keys more, but compute more masked scores.
  template <class Work>
  void for_queries(Work work) const {
    const Index fitting = problem.causal ? kFewestQueries * ceil_div(tokens.count, 512) : kMostQueries;
    const Index step = std::min(kMostQueries, fitting);
    for (Index head = heads.start; head < heads.start + heads.count; ++head) {
      for (Index start = 0; start < tokens.count; start += step) {
        work(head, Span{start, std::min(step, tokens.count - start)});
      }
    }
  }

  // Calls work(keys), for all that the queries see.
  template <class Work>
  void for_keys(Span queries, Work work) const {
    const Index end = end_of_keys(queries.start + queries.count - 1);
    for (Index start = first_key(queries.start) / kPanelCols * kPanelCols; start < end; start += kKeysAtOnce) {
      work(Span{start, std::min(kKeysAtOnce, end - start)});
    }
  }

  Index end_of_keys(Index query) const { return problem.causal ? before + query + 1 : tokens.count; }

  template <class Value>
  void drop(Value* row, Index head, Index position, Span keys) const {
    if (!problem.dropout.share) return;
    const DropoutRow mask(problem.dropout, (tokens.start + position) * problem.query.heads + head);
    for (Index i = 0; i < keys.count; i += kLanes) store(row + i, load(row + i) * mask.factors(keys.start + i));
  }

  Index first_key(Index query) const {
    return problem.window ? std::max<Index>(0, before + query + 1 - problem.window) : 0;
  }

  // Turns one query's dot products into logits, masked up to a whole vector.
  void make_logits(float* row, Index query, Span keys) const {
    const Index padded = round_up(keys.count, kLanes);
    const float cap = problem.softcap;
    if (problem.scale != 1) scale_row(row, padded, problem.scale);
    for (Index i = 0; cap && i < padded; i += kLanes) {
      store(row + i, tanh(load(row + i) * splat(1 / cap)) * splat(cap));
    }
    const auto place = [&](Index key) { return row + std::clamp<Index>(key - keys.start, 0, padded); };
    std::fill(row, place(first_key(query)), kMasked);
    std::fill(place(end_of_keys(query)), row + padded, kMasked);
  }
};

// For a weight that a product will take as a `Value`.
template <class Value>
NT_INLINE Vec exp_as(Vec x) {
  if constexpr (std::is_same_v<Value, float>) return exp(x);
  return rough_exp(x);
}

// One query's softmax over the keys so far.
struct RunningSoftmax {
  float peak = std::numeric_limits<float>::lowest(), total = 0;

  // Writes the unnormalised weights, and returns the factor for those written before.
  template <class Value>
  float absorb(const float* logits, Index count, Value* weights) {
    Vec largest = splat(peak), sum = splat(0);
    for (Index i = 0; i < count; i += kLanes) largest = max(largest, load(logits + i));
    const float before = peak, shift = peak = max_of(largest);
    for (Index i = 0; i < count; i += kLanes) {
      const Vec weight = exp_as<Value>(load(logits + i) - splat(shift));
      store(weights + i, weight);
      sum = sum + weight;
    }
    const float decay = shift == before ? 1 : total == 0 ? 0 : std::exp(before - shift);
    total = total * decay + sum_of(sum);
    return decay;
  }
};

// Turns `logits` into probabilities, and `grads` of probabilities into those of dot products.
template <class Value>
void softmax_backward(const Attention& p, float* logits, float* grads, Index count, float log_sum,
                      float mean_grad) {
  const float scale = p.scale, cap = p.softcap;
  for (Index i = 0; i < count; i += kLanes) {
    const Vec logit = load(logits + i), probability = exp_as<Value>(logit - splat(log_sum));
    Vec grad = probability * (load(grads + i) - splat(mean_grad)) * splat(scale);
    if (cap) {
      const Vec capped = max(splat(-1), logit * splat(1 / cap));  // a masked logit is -inf
      grad = grad * (splat(1) - capped * capped);
    }
    store(logits + i, probability);
    store(grads + i, grad);
  }
}

template <class Math>
Left as_operand(Sums block, Index rows, Index cols, Scratch& memory) {
  if (Math::kPerWord == 1) return block.as_left();
  const Sums words = sums_for(rows, lines_for<Math>(round_up(cols, kLanes)), memory);
  for (Index r = 0; r < rows; ++r) {
    convert(block.row(r), round_up(cols, kLanes), reinterpret_cast<typename Math::Value*>(words.row(r)));
  }
  return words.as_left();
}

// Overwrites the block.
template <class Math>
Left as_transposed_operand(Sums block, Index rows, Index cols) {
  alignas(64) static constexpr float zeros[kKeysAtOnce] = {};
  for (Index r = 0; Math::kPerWord > 1 && r < rows; r += 2) {
    const float* const pair[] = {block.row(r), r + 1 < rows ? block.row(r + 1) : zeros};
    for (Index i = 0; i < cols; i += kLanes) store(block.row(r) + i, Math::words(pair, i));
  }
  return Left::rows_of(block.data, block.stride * Math::kPerWord).transposed();
}

template <class Math>
void forward(const Task& task) {
  using Value = typename Math::Value;
  thread_local Scratch memory[6];
  const Index key_lines = lines_for<Math>(task.key.cols), value_width = task.value.cols;
  const Panels key_columns = transpose_as_panels<Math>(task.key, memory[0]);
  const Panels values = rows_as_panels<Math>(task.value, {0, task.value.rows}, memory[1]);
  const Sums scores = sums_for(kTileRows, kKeysAtOnce, memory[2]);
  const Sums weights = sums_for(kTileRows, kKeysAtOnce, memory[3]);

  task.for_queries([&](Index head, Span rows) {
    const Sums queries = copy_rows<Value>(task.of(task.problem.query, head), rows, memory[4]);
    const Sums mixed = zeros_for(rows.count, value_width, memory[5]);
    RunningSoftmax softmax[kMostQueries];
    task.for_keys(rows, [&](Span all_keys) {
      for (Index first = 0; first < rows.count; first += kTileRows) {
        const Index count = std::min<Index>(kTileRows, rows.count - first);
        const Span keys{all_keys.start,
                        std::min(all_keys.count, task.end_of_keys(rows.start + first + count - 1) - all_keys.start)};
        if (keys.count <= 0) continue;
        multiply<Math>(queries.from(first).as_left(), key_columns.from(0, keys.start), count, key_lines,
                       keys.count, scores, false);
        for (Index r = 0; r < count; ++r) {
          task.make_logits(scores.row(r), rows.start + first + r, keys);
          Value* const row = reinterpret_cast<Value*>(weights.row(r));
          const float decay = softmax[first + r].absorb(scores.row(r), keys.count, row);
          task.drop(row, head, rows.start + first + r, keys);
          if (decay != 1) scale_row(mixed.row(first + r), value_width, decay);
        }
        multiply<Math>(weights.as_left(), values.from(lines_for<Math>(keys.start), 0), count,
                       lines_for<Math>(keys.count), value_width, mixed.from(first), true);
      }
    });
    for (Index r = 0; r < rows.count; ++r) {
      scale_row(mixed.row(r), value_width, 1 / softmax[r].total);
      task.log_sums(head)[rows.start + r] = softmax[r].peak + std::log(softmax[r].total);
    }
    write_rows(task.of(task.problem.out, head), rows, mixed);
  });
}

// Writes the queries' gradients, and returns those of the keys and of the values.
template <class Math>
std::array<Sums, 2> backward(const Task& task, const Heads& grad_out, const Heads& grad_query) {
  using Value = typename Math::Value;
  thread_local Scratch memory[14];
  const Index length = task.key.rows, key_width = task.key.cols, value_width = task.value.cols;
  const Panels key_columns = transpose_as_panels<Math>(task.key, memory[0]);
  const Panels value_columns = transpose_as_panels<Math>(task.value, memory[1]);
  const Panels key_rows = rows_as_panels<Math>(task.key, {0, length}, memory[2]);
  const Sums scores = sums_for(kMostQueries, kKeysAtOnce, memory[3]);
  const Sums score_grads = sums_for(kMostQueries, kKeysAtOnce, memory[4]);
  const Sums key_grads = zeros_for(length, key_width, memory[5]);
  const Sums value_grads = zeros_for(length, value_width, memory[6]);

  task.for_queries([&](Index head, Span rows) {
    const Matrix query = task.of(task.problem.query, head), out_grad = task.of(grad_out, head);
    const Sums outs = copy_rows<float>(task.of(task.problem.out, head), rows, memory[7]);
    const Sums exact_out_grads = copy_rows<float>(out_grad, rows, memory[8]);
    float mean_grads[kMostQueries];
    for (Index r = 0; r < rows.count; ++r) mean_grads[r] = dot(outs.row(r), exact_out_grads.row(r), value_width);
    const Left out_grads = (Math::kPerWord == 1 ? exact_out_grads : copy_rows<Value>(out_grad, rows, memory[7])).as_left();
    const Left queries = copy_rows<Value>(query, rows, memory[9]).as_left();
    const Panels query_rows = rows_as_panels<Math>(query, rows, memory[10]);
    const Panels out_grad_rows = rows_as_panels<Math>(out_grad, rows, memory[11]);
    const Sums query_grads = zeros_for(rows.count, key_width, memory[12]);

    task.for_keys(rows, [&](Span keys) {
      multiply<Math>(queries, key_columns.from(0, keys.start), rows.count, lines_for<Math>(key_width),
                     keys.count, scores, false);
      multiply<Math>(out_grads, value_columns.from(0, keys.start), rows.count,
                     lines_for<Math>(value_width), keys.count, score_grads, false);
      for (Index r = 0; r < rows.count; ++r) {
        task.make_logits(scores.row(r), rows.start + r, keys);
        task.drop(score_grads.row(r), head, rows.start + r, keys);
        softmax_backward<Value>(task.problem, scores.row(r), score_grads.row(r), keys.count,
                                task.log_sums(head)[rows.start + r], mean_grads[r]);
        task.drop(scores.row(r), head, rows.start + r, keys);
      }
      multiply<Math>(as_operand<Math>(score_grads, rows.count, keys.count, memory[13]),
                     key_rows.from(lines_for<Math>(keys.start), 0), rows.count, lines_for<Math>(keys.count),
                     key_width, query_grads, true);
      multiply<Math>(as_transposed_operand<Math>(score_grads, rows.count, keys.count), query_rows,
                     keys.count, lines_for<Math>(rows.count), key_width, key_grads.from(keys.start), true);
      multiply<Math>(as_transposed_operand<Math>(scores, rows.count, keys.count), out_grad_rows,
                     keys.count, lines_for<Math>(rows.count), value_width, value_grads.from(keys.start), true);
    });
    write_rows(task.of(grad_query, head), rows, query_grads);
  });
  return {key_grads, value_grads};
}

// Examples that share tokens all add to those tokens' gradients, so one task takes them in turn.
template <class Math>
void backward_of_family(const Attention& p, Index index, const Heads& grad_out, const Heads& grad_query,
                        std::array<const Heads*, 2> outs) {
  thread_local Scratch memory[2];
  const Index first = index / tasks_per_example(p), slot = index % tasks_per_example(p);
  Index end = first + 1;
  while (shared_by(p, end)) ++end;
  const Span family{p.bounds[first], p.bounds[end] - p.bounds[first]};
  std::array<Sums, 2> totals;
  if (end == first + 1) {
    totals = backward<Math>(Task(p, index), grad_out, grad_query);
  } else {
    for (int i = 0; i < 2; ++i) totals[i] = zeros_for(family.count, outs[i]->width, memory[i]);
    for (Index example = first; example < end; ++example) {
      const Task task(p, example * tasks_per_example(p) + slot);
      const std::array<Sums, 2> own = backward<Math>(task, grad_out, grad_query);
      task.for_tokens([&](Index position, Index token) {
        for (int i = 0; i < 2; ++i) {
          float* const total = totals[i].row(token - family.start);
          for (Index at = 0; at < outs[i]->width; at += kLanes) store(total + at, load(total + at) + load(own[i].row(position) + at));
        }
      });
    }
  }
  for (int i = 0; i < 2; ++i) write_rows(head_of(*outs[i], family, slot), {0, family.count}, totals[i]);
}

}  // namespace
}  // namespace nt

using namespace nt;

int nt_attention(int threads, const Attention* problem) {
  return parallel_for(threads, problem->examples * tasks_per_example(*problem), [&](Index index) {
    with_math(problem->query.format, [&](auto math) { forward<decltype(math)>(Task(*problem, index)); });
  });
}

int nt_attention_backward(int threads, const Attention* problem, const Heads* grad_out,
                          const Heads* grad_query, const Heads* grad_key, const Heads* grad_value) {
  return parallel_for(threads, problem->examples * tasks_per_example(*problem), [&](Index index) {
    if (shared_by(*problem, index / tasks_per_example(*problem))) return;
    with_math(problem->query.format, [&](auto math) {
      backward_of_family<decltype(math)>(*problem, index, *grad_out, *grad_query, {grad_key, grad_value});
    });
  });
}
