// RMSNorm, rotary embedding, dropout, the gated activation and column gains, each in one pass over
// memory. All the matrices of a call share one format, but a gate's two inputs may have their own.
#include <cmath>

#include "dropout.h"
#include "rows.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kValuesPerTask = 1 << 14;

// Calls work(row_of, row) for each row, where row_of(matrix) is a typed pointer to that row.
template <class Work>
int for_each_row(int threads, const Matrix& like, Work work) {
  return parallel_ranges(threads, like.rows, kValuesPerTask / like.cols, [&](Index first, Index last) {
    with_type(like.format, nullptr, [&](auto* typed) {
      for (Index row = first; row < last; ++row) {
        work([&](const Matrix* m) { return static_cast<decltype(typed)>(m->data) + row * m->stride; }, row);
      }
    });
  });
}

// Calls work(row_of, row, gates, ups). Beside float32, the two inputs may be bfloat16.
template <class Work>
int for_each_gate_row(int threads, const Matrix& like, const Matrix& gate, const Matrix& up, Work work) {
  return for_each_row(threads, like, [&](auto row_of, Index row) {
    if constexpr (std::is_same_v<decltype(row_of(&like)), float*>) {
      const auto narrow = [&](const Matrix& m) { return static_cast<BF16*>(m.data) + row * m.stride; };
      if (gate.format == Format::bf16) return work(row_of, row, narrow(gate), narrow(up));
    }
    work(row_of, row, row_of(&gate), row_of(&up));
  });
}

template <class T>
float inverse_rms(const T* x, Index count, float eps) {
  Vec squares = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / count + eps);
}

// Both activations are x * sigmoid(x * (linear + cubic * x^2)).
struct Gate {
  Vec linear, cubic;

  explicit Gate(Activation activation) : linear(splat(1)), cubic(splat(0)) {
    if (activation == Activation::gelu_tanh) {
      linear = splat(1.59576912f);  // 2 * sqrt(2 / pi)
      cubic = linear * splat(0.044715f);
    }
  }

  NT_INLINE Vec openness(Vec x) const { return sigmoid(x * fma(cubic * x, x, linear)); }

  NT_INLINE Vec derivative(Vec x, Vec open) const {
    const Vec slope = fma(splat(3) * cubic * x, x, linear);
    return fma(x * open * (splat(1) - open), slope, open);
  }
};

}  // namespace
}  // namespace nt

using namespace nt;

int nt_rms_norm(int threads, const Matrix* x, const float* weight, float eps, const Matrix* out) {
  return for_each_row(threads, *x, [&](auto row_of, Index) {
    const auto* values = row_of(x);
    auto* normed = row_of(out);
    const Vec inverse = splat(inverse_rms(values, x->cols, eps));
    for (Index i = 0, rest = x->cols; rest > 0; i += kLanes, rest -= kLanes) {
      store(normed + i, load(values + i, rest) * inverse * load(weight + i, rest), rest);
    }
  });
}

int nt_rms_norm_backward(int threads, const Matrix* grad, const Matrix* x, const float* weight,
                         float eps, const Matrix* grad_x) {
  return for_each_row(threads, *x, [&](auto row_of, Index) {
    const auto *values = row_of(x), *grads = row_of(grad);
    auto* out = row_of(grad_x);
    const float inverse = inverse_rms(values, x->cols, eps);
    Vec overlap = splat(0);
    for (Index i = 0, rest = x->cols; rest > 0; i += kLanes, rest -= kLanes) {
      overlap = fma(load(grads + i, rest) * load(weight + i, rest), load(values + i, rest), overlap);
    }
    const Vec along_x = splat(sum_of(overlap) / x->cols * inverse * inverse);
    for (Index i = 0, rest = x->cols; rest > 0; i += kLanes, rest -= kLanes) {
      const Vec weighted = load(grads + i, rest) * load(weight + i, rest);
      store(out + i, (weighted - load(values + i, rest) * along_x) * splat(inverse), rest);
    }
  });
}

int nt_rotary(int threads, const Matrix* x, const Matrix* cos, const Matrix* sin, int32_t backward,
              const Matrix* out) {
  const Index half = cos->cols / 2;
  return for_each_row(threads, *x, [&](auto row_of, Index) {
    const auto *values = row_of(x), *cosines = row_of(cos), *sines = row_of(sin);
    auto* turned = row_of(out);
    for (Index head = 0; head < x->cols; head += 2 * half) {
      for (Index i = 0, rest = half; rest > 0; i += kLanes, rest -= kLanes) {
        const Vec a = load(values + head + i, rest), b = load(values + head + half + i, rest);
        const Vec minus_sin = splat(0) - load(sines + i, rest), plus_sin = load(sines + half + i, rest);
        store(turned + head + i,
              fma(a, load(cosines + i, rest), b * (backward ? plus_sin : minus_sin)), rest);
        store(turned + head + half + i,
              fma(b, load(cosines + half + i, rest), a * (backward ? minus_sin : plus_sin)), rest);
      }
    }
  });
}

int nt_dropout(int threads, const Dropout* dropout, const Matrix* x, const Matrix* out) {
  return for_each_row(threads, *x, [&](auto row_of, Index row) {
    const auto* values = row_of(x);
    auto* kept = row_of(out);
    const DropoutRow mask(*dropout, row);
    for (Index i = 0, rest = x->cols; rest > 0; i += kLanes, rest -= kLanes) {
      store(kept + i, load(values + i, rest) * mask.factors(i), rest);
    }
  });
}

int nt_add(int threads, const Matrix* addend, const Matrix* total) {
  return for_each_row(threads, *total, [&](auto row_of, Index) {
    const auto* values = row_of(addend);
    auto* sums = row_of(total);
    for (Index i = 0, rest = total->cols; rest > 0; i += kLanes, rest -= kLanes) {
      store(sums + i, load(sums + i, rest) + load(values + i, rest), rest);
    }
  });
}

int nt_gate(int threads, Activation activation, const RowGains* gains, const Matrix* gate, const Matrix* up,
            const Matrix* out) {
  return for_each_gate_row(threads, *out, *gate, *up, [&](auto row_of, Index row, const auto* gates, const auto* ups) {
    const Gate function(activation);
    const Vec gain = splat(gains ? gains->values[row] : 1);
    auto* products = row_of(out);
    for (Index i = 0, rest = gate->cols; rest > 0; i += kLanes, rest -= kLanes) {
      const Vec x = load(gates + i, rest);
      store(products + i, x * function.openness(x) * (load(ups + i, rest) * gain), rest);
    }
  });
}

int nt_gate_backward(int threads, Activation activation, const RowGains* gains, const Matrix* grad,
                     const Matrix* gate, const Matrix* up, const Matrix* grad_gate, const Matrix* grad_up) {
  return for_each_gate_row(threads, *grad, *gate, *up, [&](auto row_of, Index row, const auto* gates, const auto* ups) {
    const Gate function(activation);
    const Vec gain = splat(gains ? gains->values[row] : 1);
    const auto* grads = row_of(grad);
    auto *gate_grads = row_of(grad_gate), *up_grads = row_of(grad_up);
    Vec gain_grad = splat(0);
    for (Index i = 0, rest = gate->cols; rest > 0; i += kLanes, rest -= kLanes) {
      const Vec x = load(gates + i, rest), open = function.openness(x), g = load(grads + i, rest);
      const Vec y = load(ups + i, rest), pull = g * x * open;
      store(gate_grads + i, g * (y * gain) * function.derivative(x, open), rest);
      store(up_grads + i, pull * gain, rest);
      gain_grad = fma(pull, y, gain_grad);
    }
    if (gains) gains->grads[row] = sum_of(gain_grad);
  });
}

int nt_scale_columns(int threads, const Matrix* x, const float* gain, const Matrix* out) {
  return for_each_row(threads, *x, [&](auto row_of, Index) {
    for (Index i = 0, rest = x->cols; rest > 0; i += kLanes, rest -= kLanes) {
      store(row_of(out) + i, load(row_of(x) + i, rest) * load(gain + i, rest), rest);
    }
  });
}

int nt_scale_columns_backward(int threads, const Matrix* grad, const Matrix* x, const float* gain,
                              const Matrix* grad_x, const Matrix* grad_gains) {
  const Index shares = grad_gains->rows, cols = x->cols;
  return parallel_for(threads, shares, [&](Index share) {
    float* const sums = static_cast<float*>(grad_gains->data) + share * grad_gains->stride;
    std::fill(sums, sums + cols, 0.0f);
    with_type(x->format, x->data, [&](auto* data) {
      for (Index row = x->rows * share / shares; row < x->rows * (share + 1) / shares; ++row) {
        const auto* values = data + row * x->stride;
        const auto* grads = static_cast<decltype(data)>(grad->data) + row * grad->stride;
        auto* out = static_cast<decltype(data)>(grad_x->data) + row * grad_x->stride;
        for (Index i = 0, rest = cols; rest > 0; i += kLanes, rest -= kLanes) {
          const Vec g = load(grads + i, rest);
          store(sums + i, fma(g, load(values + i, rest), load(sums + i, rest)), rest);
          store(out + i, g * load(gain + i, rest), rest);
        }
      }
    });
  });
}
