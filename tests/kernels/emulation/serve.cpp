// Runs calls into another system's library on behalf of tests/remote.py, which has the other end of
// the pipes.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

struct Call {
  char name[48];
  int32_t place_of_real;  // among all the arguments, or -1
  float real;
  int64_t integers[8];
  uint64_t size;  // of the memory that follows, and is sent back after the status
};

alignas(64) char memory[1 << 28];

#if defined(_WIN32)
void* open_library(const char* path) { return LoadLibraryA(path); }
void* find(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

// Each argument has a slot, whatever its type, and a variadic call fills both of a slot's registers.
int run(void* kernel, const Call& call) {
  double slots[8] = {};
  for (int slot = 0, next = 0; slot < 8; ++slot) {
    if (slot == call.place_of_real) {
      std::memcpy(&slots[slot], &call.real, sizeof call.real);
    } else {
      std::memcpy(&slots[slot], &call.integers[next++], sizeof(int64_t));
    }
  }
  const double* s = slots;
  return reinterpret_cast<int (*)(...)>(kernel)(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]);
}

bool prepare(void* library) {
  for (FILE* pipe : {stdin, stdout}) _setmode(_fileno(pipe), _O_BINARY);
  // Microsoft's OpenMP stands in for torch's, which has the same function.
  void* fork = find(open_library("vcomp140.dll"), "_vcomp_fork");
  reinterpret_cast<void (*)(void*)>(find(library, "nt_use_team"))(fork);
  return fork;
}
#else
void* open_library(const char* path) { return dlopen(path, RTLD_NOW); }
void* find(void* library, const char* name) { return dlsym(library, name); }

// AArch64 passes integers and floats in separate registers, so one signature serves every kernel.
int run(void* kernel, const Call& call) {
  using Kernel = int (*)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, float);
  const int64_t* n = call.integers;
  return reinterpret_cast<Kernel>(kernel)(n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], call.real);
}

bool prepare(void*) { return true; }
#endif

}  // namespace

int main(int, char** arguments) {
  void* library = open_library(arguments[1]);
  if (!library) return std::fprintf(stderr, "Cannot load %s\n", arguments[1]), 1;
  if (void* features = find(library, "nt_features")) {
    return std::puts(reinterpret_cast<const char* (*)()>(features)()) < 0;
  }
  if (!prepare(library)) return 1;
  const char* const start = memory;
  std::fwrite(&start, sizeof start, 1, stdout);
  for (Call call; std::fflush(stdout) == 0 && std::fread(&call, sizeof call, 1, stdin);) {
    if (call.size > sizeof memory || !std::fread(memory, call.size, 1, stdin)) return 1;
    std::putchar(run(find(library, call.name), call));
    std::fwrite(memory, call.size, 1, stdout);
  }
}
