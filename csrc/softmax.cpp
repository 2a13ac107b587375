// Softmaxes over the vocabulary, each row's while it is in the cache.
#include <cmath>
#include <limits>

#include "rows.h"
#include "threads.h"

using namespace nt;

int nt_absorb_logits(int threads, const Matrix* logits, Index first_word, const Softmax* softmax,
                     const Matrix* weights) {
  constexpr Index rows_per_task = 16;
  const Softmax& s = *softmax;
  const Index count = logits->cols, padded = round_up(count, kLanes);
  return parallel_ranges(threads, logits->rows, rows_per_task, [&](Index first, Index last) {
    constexpr float none = -std::numeric_limits<float>::infinity();
    thread_local Scratch memory;
    float* const values = memory.floats(padded);
    for (Index row = first; row < last; ++row) {
      const float* raw = read_row(*logits, row, 0, count, padded, values);
      for (Index i = 0; i < padded; i += kLanes) {
        const Vec scaled = load(raw + i) * splat(s.scale);
        store(values + i, s.softcap ? tanh(scaled * splat(1 / s.softcap)) * splat(s.softcap) : scaled);
      }
      std::fill(values + count, values + padded, none);
      Vec largest = splat(s.peak[row]), mass = splat(0);
      for (Index i = 0; i < padded; i += kLanes) largest = max(largest, load(values + i));
      const float peak = max_of(largest);
      if (const Index column = s.targets[row] - first_word; 0 <= column && column < count) {
        s.target_logit[row] = values[column];
        values[column] = none;
      }
      for (Index i = 0; i < padded; i += kLanes) {
        const Vec logit = load(values + i), weight = exp(logit - splat(peak));
        const Vec capped = s.softcap ? max(splat(-1), logit * splat(1 / s.softcap)) : splat(0);
        mass = mass + weight;
        store(values + i, weight * (splat(1) - capped * capped) * splat(s.scale));
      }
      write_row(*weights, row, 0, count, values);
      s.decay[row] = std::exp(s.peak[row] - peak);
      s.other_mass[row] = s.other_mass[row] * s.decay[row] + sum_of(mass);
      s.peak[row] = peak;
    }
  });
}

int nt_divergence(int threads, const Matrix* logits, const Matrix* wanted, float* divergences, const Matrix* grads) {
  const Index count = logits->cols, padded = round_up(count, kLanes);
  return parallel_ranges(threads, logits->rows, 2, [&](Index first, Index last) {
    thread_local Scratch memory[2];
    float *const own = memory[0].floats(padded), *const theirs = memory[1].floats(padded);
    // Leaves each logit less the largest. One that is far below it counts as never chosen.
    const auto shift = [&](const Matrix& m, Index row, float* values) {
      copy_row(m, row, 0, count, values);
      std::fill(values + count, values + padded, -1e30f);
      Vec largest = load(values);
      for (Index i = 0; i < padded; i += kLanes) largest = max(largest, load(values + i));
      const Vec peak = splat(max_of(largest));
      for (Index i = 0; i < padded; i += kLanes) store(values + i, max(splat(-1e30f), load(values + i) - peak));
    };
    for (Index row = first; row < last; ++row) {
      shift(*logits, row, own);
      shift(*wanted, row, theirs);
      Vec own_mass = splat(0), their_mass = splat(0), gaps = splat(0);
      for (Index i = 0; i < padded; i += kLanes) {
        const Vec a = load(own + i), b = load(theirs + i), own_weight = exp(a), their_weight = exp(b);
        gaps = fma(their_weight, b - a, gaps);
        own_mass = own_mass + own_weight;
        their_mass = their_mass + their_weight;
        store(own + i, own_weight);
        store(theirs + i, their_weight);
      }
      const float own_total = sum_of(own_mass), their_total = sum_of(their_mass);
      divergences[row] = sum_of(gaps) / their_total + std::log(own_total / their_total);
      for (Index i = 0; i < padded; i += kLanes) {
        store(own + i, load(own + i) * splat(1 / own_total) - load(theirs + i) * splat(1 / their_total));
      }
      write_row(*grads, row, 0, count, own);
    }
  });
}
