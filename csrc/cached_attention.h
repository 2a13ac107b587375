// Attention of new tokens to themselves and to their sequence's cache.
#pragma once
#include "api.h"

namespace nt {

// Norms and turns the queries and keys, stores the keys and values in the runs' pages, and attends.
// `qkv` has each token's queries, keys and values side by side.
int attend_with_cache(int threads, const Decoder& decoder, Index layer, const Runs& runs, const Matrix& qkv,
                      const Matrix& out);

}  // namespace nt
