#include "cached_attention.h"

#include <cmath>
#include <limits>
#include <vector>

#include "rows.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kTileCols = kTileVecs * kLanes, kRowsOfATask = 8 * kTileRows;

// out = (or +=) left @ right, for `Rows` rows and kTileCols columns.
template <int Rows, class T>
void multiply_tile(const float* left, Index left_stride, const T* right, Index right_stride, Index depth, float* out,
                   Index out_stride, bool add) {
  Vec sums[Rows][kTileVecs];
  NT_UNROLL for (int r = 0; r < Rows; ++r) {
    NT_UNROLL for (int v = 0; v < kTileVecs; ++v) sums[r][v] = add ? load(out + r * out_stride + v * kLanes) : splat(0);
  }
  for (Index k = 0; k < depth; ++k) {
    Vec line[kTileVecs];
    NT_UNROLL for (int v = 0; v < kTileVecs; ++v) line[v] = load(right + k * right_stride + v * kLanes);
    NT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(left[r * left_stride + k]);
      NT_UNROLL for (int v = 0; v < kTileVecs; ++v) sums[r][v] = fma(factor, line[v], sums[r][v]);
    }
  }
  NT_UNROLL for (int r = 0; r < Rows; ++r) {
    NT_UNROLL for (int v = 0; v < kTileVecs; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

template <int Rows = kTileRows, class... Arguments>
NT_INLINE void multiply_fitted_tile(Index rows, Arguments... arguments) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_fitted_tile<Rows - 1>(rows, arguments...);
  }
  multiply_tile<Rows>(arguments...);
}

// Leaves exp(score - the largest) in [first, last), and zero elsewhere. Returns their sum.
float exponentiate(float* scores, Index count, Index first, Index last, float softcap) {
  for (Index i = 0; softcap && i < count; i += kLanes) {
    store(scores + i, tanh(load(scores + i) * splat(1 / softcap)) * splat(softcap));
  }
  std::fill(scores, scores + first, std::numeric_limits<float>::lowest());
  std::fill(scores + last, scores + count, std::numeric_limits<float>::lowest());
  Vec largest = load(scores), total = splat(0);
  for (Index i = kLanes; i < count; i += kLanes) largest = max(largest, load(scores + i));
  const Vec peak = splat(max_of(largest));
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp(load(scores + i) - peak);
    store(scores + i, weight);
    total = total + weight;
  }
  return sum_of(total);
}

// A token of a run, and its row in the pass.
struct Place {
  const Run* run;
  Index row, position;
};

// Some of the queries that share a key head, counted over a run's tokens and then over the heads.
struct Task {
  Place start;  // the run's
  Index key_head, first, last;
};

template <class T>
struct Pass {
  const Decoder& d;
  const Index index;
  const Matrix &qkv, &out;
  float* const queries;  // ready and scaled: [tokens, heads, width]
  const Layer& layer = d.layers[index];
  const Index width = d.head_width, group = d.heads / d.key_heads;

  T* keys(const Run& run, Index position, Index head) const {
    return static_cast<T*>(run.pages[position / kPageTokens].data) + (index * d.key_heads + head) * 2 * kPageTokens * width;
  }
  T* values(const Run& run, Index position, Index head) const { return keys(run, position, head) + kPageTokens * width; }

  void prepare_head(float* x, const Norm& norm, Index position, float scale) const {
    if (norm.gain) {
      const Vec inverse = splat(1 / std::sqrt(dot(x, x, width) / width + norm.eps));
      for (Index i = 0, rest = width; rest > 0; i += kLanes, rest -= kLanes) {
        store(x + i, load(x + i, rest) * inverse * load(norm.gain + i, rest), rest);
      }
    }
    const Index half = width / 2;
    for (Index i = 0, rest = half; rest > 0; i += kLanes, rest -= kLanes) {
      const Vec a = load(x + i, rest) * splat(scale), b = load(x + half + i, rest) * splat(scale);
      const auto read = [&](const float* table, Index at, float plain) {
        return table ? load(table + position * width + at, rest) : splat(plain);
      };
      store(x + i, a * read(layer.cos, i, 1) - b * read(layer.sin, i, 0), rest);
      store(x + half + i, fma(b, read(layer.cos, half + i, 1), a * read(layer.sin, half + i, 0)), rest);
    }
  }

  void prepare(const Place& place) const {
    thread_local Scratch memory;
    const Index query_cols = d.heads * width, key_cols = d.key_heads * width;
    float *const own = queries + place.row * query_cols, *const pairs = memory.floats(2 * key_cols + width);
    copy_row(qkv, place.row, 0, query_cols, own);
    for (Index head = 0; head < d.heads; ++head) prepare_head(own + head * width, layer.query_norm, place.position, layer.scale);
    copy_row(qkv, place.row, query_cols, 2 * key_cols, pairs);
    T* const key = reinterpret_cast<T*>(pairs + 2 * key_cols);
    const Index slot = place.position % kPageTokens;
    for (Index head = 0; head < d.key_heads; ++head) {
      prepare_head(pairs + head * width, layer.key_norm, place.position, 1);
      convert(pairs + head * width, width, key);
      T* const column = keys(*place.run, place.position, head) + slot;
      for (Index i = 0; i < width; ++i) std::memcpy(column + i * kPageTokens, key + i, sizeof(T));
      convert(pairs + key_cols + head * width, width, values(*place.run, place.position, head) + slot * width);
    }
  }

  Index first_seen(Index position) const { return layer.window ? std::max<Index>(0, position + 1 - layer.window) : 0; }

  // Keys are taken from the start of a page, and those that a query does not see add exact zeros.
  // So its result does not depend on the queries beside it.
  void attend_tile(const Task& task, Index first, Index rows) const {
    thread_local Scratch memory;
    const Run& run = *task.start.run;
    const auto position = [&](Index r) { return run.start + (first + r) / group; };
    const auto row_of = [&](Index r) { return task.start.row + (first + r) / group; };
    const auto col_of = [&](Index r) { return (task.key_head * group + (first + r) % group) * width; };
    const Index from = first_seen(position(0)) / kPageTokens * kPageTokens, end = position(rows - 1) + 1;
    const Index count = round_up(end - from, kTileCols), stride = count + 16, padded = round_up(width, kTileCols);
    float* const own = memory.floats(kTileRows * (2 * padded + round_up(stride, 1024)));
    float *const mixed = own + kTileRows * padded, *const scores = mixed + kTileRows * padded;
    for (Index r = 0; r < rows; ++r) std::copy_n(queries + row_of(r) * d.heads * width + col_of(r), width, own + r * padded);
    for (Index at = from; at < end; at += kTileCols) {
      const T* const right = keys(run, at, task.key_head) + at % kPageTokens;
      multiply_fitted_tile(rows, +own, padded, right, kPageTokens, width, scores + at - from, stride, false);
    }
    float totals[kTileRows];
    for (Index r = 0; r < rows; ++r) {
      totals[r] = exponentiate(scores + r * stride, count, first_seen(position(r)) - from, position(r) + 1 - from, layer.softcap);
    }
    for (Index at = from; at < end; at += kPageTokens) {
      for (Index col = 0; col < width; col += kTileCols) {
        const T* const right = values(run, at, task.key_head) + col;
        multiply_fitted_tile(rows, scores + at - from, stride, right, width, std::min(kPageTokens, end - at), mixed + col,
                             padded, at != from);
      }
    }
    for (Index r = 0; r < rows; ++r) {
      float* const sums = mixed + r * padded;
      for (Index i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * splat(1 / totals[r]));
      write_row(out, row_of(r), col_of(r), width, sums);
    }
  }

  void attend(const Task& task) const {
    const Index count = task.last - task.first, tile = ceil_div(count, ceil_div(count, kTileRows));
    for (Index first = task.first; first < task.last; first += tile) attend_tile(task, first, std::min(tile, task.last - first));
  }

  int run(int threads, const Runs& runs) const {
    std::vector<Place> places;
    std::vector<Task> tasks;
    for (const Run* run = runs.each; run < runs.each + runs.count; ++run) {
      const Place start{run, static_cast<Index>(places.size()), run->start};
      for (Index i = 0; i < run->length; ++i) places.push_back({run, start.row + i, run->start + i});
      // With one token and few key heads, the heads of a group are shared out too.
      const Index total = run->length * group;
      const Index size = std::min(kRowsOfATask, ceil_div(total, ceil_div(threads, runs.count * d.key_heads)));
      for (Index head = 0; head < d.key_heads; ++head) {
        for (Index last = total; last > 0; last -= size) tasks.push_back({start, head, std::max<Index>(0, last - size), last});
      }
    }
    return parallel_ranges(threads, places.size(), 16,
                           [&](Index first, Index last) {
                             for (Index i = first; i < last; ++i) prepare(places[i]);
                           }) ||
           parallel_for(threads, tasks.size(), [&](Index i) { attend(tasks[i]); });
  }
};

}  // namespace

int attend_with_cache(int threads, const Decoder& decoder, Index layer, const Runs& runs, const Matrix& qkv,
                      const Matrix& out) {
  thread_local Scratch memory;
  float* const queries = memory.floats(qkv.rows * decoder.heads * decoder.head_width);
  int status = 0;
  with_type(decoder.cache_format, nullptr, [&](auto* typed) {
    status = Pass<std::remove_pointer_t<decltype(typed)>>{decoder, layer, qkv, out, queries}.run(threads, runs);
  });
  return status;
}

}  // namespace nt
