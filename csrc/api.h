// The C interface, mirrored by src/nibbletune/kernels/abi.py. It is built once per instruction set.
#pragma once
#include <cstdint>

#if defined(_WIN32)
// CMakeLists.txt lists these for the linker. With dllexport, clang allows no thread_local in them.
#define NT_EXPORT extern "C"
#else
#define NT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace nt {

using Index = int64_t;

enum class Format : int32_t { f32, bf16, f16, nibbles, int8, three_bits, two_bits, blocks };
enum class Activation : int32_t { silu, gelu_tanh };

// Row-major storage. The fields after `stride` serve the packed formats only.
struct Matrix {
  Format format;
  void* data;
  Index rows, cols, stride;
  const void* scales = nullptr;  // float, or one byte each when nested_scales is set
  const float* codebook = nullptr;  // 16 levels, whatever the width
  int32_t block_shift = 0;  // log2 of the block size
  const float* nested_scales = nullptr;
  const float* nested_map = nullptr;
  const float* nested_offset = nullptr;
  Index first_row = 0;  // of the stored ones, since blocks of scales may straddle rows
  int32_t block_type = 0, block_bytes = 0;  // of `blocks`, which hold their own scales: block_types.h
};

// left @ right, or left @ right.T
struct Term {
  Matrix left, right;
  int32_t transposed;
  int32_t eight_bit = 0;  // whether it is computed in integers
};

// out = x @ (weight + scale * up @ down).T + bias. With no update, `down` has no rows.
struct Projection {
  Matrix weight, out;  // in the backward pass, `out` is its gradient
  Matrix down, up, grad_down, grad_up;
  const float* bias;
  int32_t eight_bit;  // of the product with `weight`, in this call's direction
};

struct Projections {
  const Projection* each;
  Index count;
  float scale;
  Matrix x;
  Matrix narrow;  // each scale * x @ down.T side by side: written forward, read backward
};

// [tokens, heads, width], with the last axis contiguous.
struct Heads {
  Format format;
  void* data;
  Index heads, width, token_stride, head_stride;
};

struct Dropout {
  float share;  // of the values that become zero; below 1
  uint32_t seed;
};

struct Attention {
  Heads query, key, value, out;
  float* log_sums;      // [heads, tokens]: written by the forward pass, read by the backward pass
  const Index* bounds;  // example i is the tokens [bounds[i], bounds[i + 1])
  Index examples;
  Index heads_per_task;  // 1, or all the query heads that share a key head
  Index window;  // 0: none
  float scale;
  float softcap;  // 0: none
  int32_t causal;
  Dropout dropout;  // of the weights, whose rows are [tokens, heads]
  const Index* shared;  // null, or how many first tokens of the example before precede each one's own
};

// A block as Llama's: DecoderBlock in kernels/operands.py. Its insides lie in `kept`, for the backward
// pass, and in `work`. So the projections' x, narrow and out, and the attention's data, are unset.
struct DecoderBlock {
  Projections into_attention, from_attention, into_gate, from_gate;
  const float *first_gain, *second_gain;
  float first_eps, second_eps;
  Activation activation;
  Attention attention;
  Matrix cos, sin, x;
  void *kept, *work;
  int32_t narrow_gates;  // whether a float32 block keeps its gate's two inputs in bfloat16
};

// A matrix for integer dot products: kernels/cpu_codes.py.
struct Codes {
  void* data;  // with 4 bits, the stored nibbles; with 8, a byte for each weight
  Index rows, cols;     // what nt_make_codes fills has room for a multiple of 16 rows
  int32_t bits, group;  // 32 weights have one scale, or 64 nibbles may. That number divides `cols`.
  void* scales;         // bfloat16
  uint8_t* levels;      // each nibble's byte, four times over
  int32_t block_type;   // if it is not 0, `data` is stored blocks, and needs no scales or levels
  int32_t in_order;     // whether a word has neighbouring columns, as with blocks, or every other one
};

// out = x @ weight.T + (its share of x @ downs.T) @ up.T + bias
struct CodeProjection {
  Codes weight;
  const void* up;  // bfloat16 [rows / 16, rank, 16], with the update's scale in it
  Index rank;
  const float* bias;
  Matrix out;  // float32
};

struct CodeProjections {
  const CodeProjection* each;
  Index count;
  Codes downs;  // stacked. With no updates, it has no rows.
  Matrix x;
};

// Projections of one input, in integers if `codes` has any. Their x, narrow and out are unset.
struct Linear {
  Projections floats;
  CodeProjections codes;
};

struct Norm {
  const float* gain;  // null: there is no norm here
  float eps;
};

// Layer in kernels/cpu_decoder.py.
struct Layer {
  Linear into_attention, from_attention, into_gate, from_gate;
  Norm before_attention, query_norm, key_norm, after_attention, before_gate, after_gate;
  Activation activation;
  float scale, softcap;  // of the attention's scores. A cap of 0 is none.
  Index window;          // 0: none
  const float *cos, *sin;  // [positions, head_width], or null
};

struct Decoder {
  const Layer* layers;
  Index count;
  Index heads, key_heads, head_width, inner;
  Format cache_format;
  Norm last_norm;
  Linear head;  // it may have no projection
};

constexpr Index kPageTokens = 64;

// For each layer and key head: the keys as [head_width, kPageTokens], and then the values as
// [kPageTokens, head_width]. 64 spare values follow the last.
struct Page {
  void* data;
};

// New tokens of one sequence. Its pages hold the earlier ones, and have room for these.
struct Run {
  const Page* pages;
  Index count;
  Index start, length;
  int32_t wants_output;  // for its last token
};

// The runs' tokens, end to end, are the rows of a pass.
struct Runs {
  const Run* each;
  Index count;
};

// Examples end to end: example i is the rows [bounds[i], bounds[i + 1]).
struct Spans {
  const Index* bounds;
  Index examples;
};

// Gated DeltaNet's recurrence: kernels/delta_rule.py. Each row of `mixed` has the heads of the
// queries, then of the keys, then of the values. The others are float32 [tokens, value_heads].
struct DeltaRule {
  Spans spans;
  Index key_heads, key_width, value_heads, value_width;
  Matrix mixed;
  float *log_decays, *strengths;
};

// A factor for each row, and where the backward pass writes its gradient.
struct RowGains {
  const float* values;
  float* grads;
};

// One value per token in each array. RunningSoftmax in kernels/operands.py says what they are.
struct Softmax {
  const Index* targets;
  float *peak, *decay, *other_mass, *target_logit;
  float scale;
  float softcap;  // 0: none
};

// A block-diagonal matrix. With `halves`, block i acts on the half-blocks halves[2i], halves[2i + 1].
struct Blocks {
  float* values;  // [count, size, size]
  Index count, size;
  const Index* halves;
};

// What a compiler turns `#pragma omp parallel` into: _vcomp_fork or GOMP_parallel.
#if defined(_WIN32)
using ForkJoin = void (*)(int in_parallel, int arguments, void (*work)(void*), ...);
#else
using ForkJoin = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
#endif

}  // namespace nt

// Lends the kernels torch's OpenMP team, so that no second pool competes with it.
NT_EXPORT void nt_use_team(nt::ForkJoin fork_join);

// The rest return 0, or 1 when memory or threads ran out.

// A value above thresholds[i] and not above the next one gets codes[i + 1].
NT_EXPORT int nt_quantize_nibbles(int threads, const nt::Matrix* values, int32_t block_size,
                                  const float* thresholds, const float* codes, uint8_t* packed,
                                  float* absmax);
// The same rule with a byte for each of a float32 row's values, for any power of two of codes.
NT_EXPORT int nt_nearest_codes(int threads, const nt::Matrix* values, int32_t levels,
                               const float* thresholds, const uint8_t* codes, uint8_t* out);
NT_EXPORT int nt_quantize_int8(int threads, const nt::Matrix* values, int8_t* codes, float* absmax);
NT_EXPORT int nt_dequantize(int threads, const nt::Matrix* packed, const nt::Matrix* out);

// out = scale * sum(terms) + bias
NT_EXPORT int nt_matmul(int threads, const nt::Term* terms, int32_t count, float scale,
                        const float* bias, const nt::Matrix* out);

// `term->right` is several experts' matrices, one below the other. Each takes its span of the rows.
// One with fewer than `fewest_for_bytes` rows is multiplied in float.
NT_EXPORT int nt_routed_matmul(int threads, const nt::Term* term, const nt::Spans* spans,
                               nt::Index fewest_for_bytes, const nt::Matrix* out);
// Row i of `out` is the sum of the rows of x that places[i * count ... (i + 1) * count) name.
NT_EXPORT int nt_sum_rows(int threads, const nt::Matrix* x, const nt::Index* places, nt::Index count,
                          const nt::Matrix* out);

NT_EXPORT int nt_project(int threads, const nt::Projections* group);
// `grad_x` may be null.
NT_EXPORT int nt_project_backward(int threads, const nt::Projections* group, const nt::Matrix* grad_x);

NT_EXPORT int nt_attention(int threads, const nt::Attention* problem);
// The key and value gradients have one head per task; the caller sums those of a group.
NT_EXPORT int nt_attention_backward(int threads, const nt::Attention* problem,
                                    const nt::Heads* grad_out, const nt::Heads* grad_query,
                                    const nt::Heads* grad_key, const nt::Heads* grad_value);

// Writes the bytes that `kept` and `work` need.
NT_EXPORT int nt_decoder_block_room(int threads, const nt::DecoderBlock* block, nt::Index* sizes);
NT_EXPORT int nt_decoder_block(int threads, const nt::DecoderBlock* block, const nt::Matrix* out);
// `grad_x` is used along the way, even if it is not wanted.
NT_EXPORT int nt_decoder_block_backward(int threads, const nt::DecoderBlock* block, const nt::Matrix* grad,
                                        const nt::Matrix* grad_x, int32_t wants_grad_x);

// Fills in the scales, and either the levels or, from any other format than nibbles, the bytes.
NT_EXPORT int nt_make_codes(int threads, const nt::Matrix* source, const nt::Codes* codes);
NT_EXPORT int nt_project_codes(int threads, const nt::CodeProjections* group);

// One pass of a whole model. `x` has the embeddings, and is overwritten. `hidden` and `logits` have
// a row for each run that wants one. `logits` is float32, and null if the decoder has no head.
NT_EXPORT int nt_decode(int threads, const nt::Decoder* decoder, const nt::Runs* runs, const nt::Matrix* x,
                        const nt::Matrix* hidden, const nt::Matrix* logits);

NT_EXPORT int nt_delta_rule(int threads, const nt::DeltaRule* rule, const nt::Matrix* out);
// `grads` is laid out as `rule` is.
NT_EXPORT int nt_delta_rule_backward(int threads, const nt::DeltaRule* rule, const nt::Matrix* grad_out,
                                     const nt::DeltaRule* grads);
// SiLU of a causal convolution of each column. `taps` is float32, with the oldest row's first.
NT_EXPORT int nt_short_convolution(int threads, const nt::Spans* spans, const nt::Matrix* taps,
                                   const nt::Matrix* x, const nt::Matrix* out);
NT_EXPORT int nt_short_convolution_backward(int threads, const nt::Spans* spans, const nt::Matrix* taps,
                                            const nt::Matrix* x, const nt::Matrix* grad, const nt::Matrix* grad_x);

NT_EXPORT int nt_absorb_logits(int threads, const nt::Matrix* logits, nt::Index first_word,
                               const nt::Softmax* softmax, const nt::Matrix* weights);
// Each row's KL divergence from softmax(wanted) to softmax(logits), and its gradient for `logits`.
NT_EXPORT int nt_divergence(int threads, const nt::Matrix* logits, const nt::Matrix* wanted, float* divergences,
                            const nt::Matrix* grads);

NT_EXPORT int nt_block_product(int threads, const nt::Blocks* blocks, const nt::Matrix* x,
                               const nt::Matrix* out);
// Either gradient may be null.
NT_EXPORT int nt_block_product_backward(int threads, const nt::Blocks* blocks,
                                        const nt::Matrix* grad, const nt::Matrix* x,
                                        const nt::Matrix* grad_x, float* grad_blocks);

// `triangles` is float32, one strict upper triangle a row. `degree` is 2 or more.
NT_EXPORT int nt_skew_series(int threads, const nt::Matrix* triangles, int32_t degree,
                             const nt::Blocks* out);
NT_EXPORT int nt_skew_series_backward(int threads, const nt::Matrix* triangles, int32_t degree,
                                      const nt::Blocks* grad, float* grad_triangles);

NT_EXPORT int nt_scale_columns(int threads, const nt::Matrix* x, const float* gain,
                               const nt::Matrix* out);
// Row i of `grad_gains`, which is float32, gets the sum over the i-th share of the rows.
NT_EXPORT int nt_scale_columns_backward(int threads, const nt::Matrix* grad, const nt::Matrix* x,
                                        const float* gain, const nt::Matrix* grad_x,
                                        const nt::Matrix* grad_gains);

NT_EXPORT int nt_rms_norm(int threads, const nt::Matrix* x, const float* weight, float eps,
                          const nt::Matrix* out);
NT_EXPORT int nt_rms_norm_backward(int threads, const nt::Matrix* grad, const nt::Matrix* x,
                                   const float* weight, float eps, const nt::Matrix* grad_x);

// Each row of x is several heads as wide as a row of cos. `backward` applies the transpose.
NT_EXPORT int nt_rotary(int threads, const nt::Matrix* x, const nt::Matrix* cos,
                        const nt::Matrix* sin, int32_t backward, const nt::Matrix* out);

// It is its own backward pass.
NT_EXPORT int nt_dropout(int threads, const nt::Dropout* dropout, const nt::Matrix* x, const nt::Matrix* out);

NT_EXPORT int nt_add(int threads, const nt::Matrix* addend, const nt::Matrix* total);

// `gains` may be null. A gradient may overwrite `grad`.
NT_EXPORT int nt_gate(int threads, nt::Activation activation, const nt::RowGains* gains,
                      const nt::Matrix* gate, const nt::Matrix* up, const nt::Matrix* out);
NT_EXPORT int nt_gate_backward(int threads, nt::Activation activation, const nt::RowGains* gains,
                               const nt::Matrix* grad, const nt::Matrix* gate, const nt::Matrix* up,
                               const nt::Matrix* grad_gate, const nt::Matrix* grad_up);
