// Gives the driver a symbol for each function of cuda.h, because PyTorch and Triton link to them
// or find them with dlsym. The build lists the functions in exports.inc.
#include <cstdint>

extern "C" int cuGetProcAddress_v2(const char*, void**, int, std::uint64_t, int*);

// The driver's functions take integers, pointers and small structures. Passing on this many words
// forwards the arguments of any of them, whether they are in registers or on the stack.
#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n

namespace {

using Function = int (*)(WORDS(long));

int unsupported(WORDS(long)) { return 801; }

Function resolve(const char* name, int version) {
  void* function = nullptr;
  cuGetProcAddress_v2(name, &function, version, 0, nullptr);
  return function ? reinterpret_cast<Function>(function) : unsupported;
}

}  // namespace

#define EXPORT(symbol, name, version)                         \
  extern "C" int symbol(WORDS(long)) {                        \
    static const Function function = resolve(#name, version); \
    return function(WORDS());                                 \
  }

#include "exports.inc"
