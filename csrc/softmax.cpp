// One slice of the vocabulary taken into a running softmax, while its row is in the L1 cache.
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
