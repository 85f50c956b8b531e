// Enough of CUDA to run kernels.cu on the CPU. Each CUDA thread of a block is a real thread, and
// shared memory is ordinary memory, so ThreadSanitizer sees a missing barrier or atomic.
#include <atomic>
#include <barrier>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>
#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#define __device__
#define __global__
#define __launch_bounds__(threads)

struct Dim { unsigned x, y; };
inline thread_local Dim threadIdx, blockIdx, blockDim, gridDim;
inline thread_local unsigned long long* shared_words;
inline thread_local std::barrier<>* block_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }

// Relaxed, as CUDA's are: they order nothing else.
constexpr auto relaxed = std::memory_order_relaxed;
template <class T> T atomicAdd(T* at, T value) { return std::atomic_ref(*at).fetch_add(value, relaxed); }
template <class T, class Beats> void replace_if(T* at, T value, Beats beats) {
  std::atomic_ref cell(*at);
  for (T old = cell.load(relaxed); beats(value, old) && !cell.compare_exchange_weak(old, value, relaxed);) {}
}
template <class T> void atomicMin(T* at, T value) { replace_if(at, value, std::less<T>()); }
template <class T> void atomicMax(T* at, T value) { replace_if(at, value, std::greater<T>()); }
template <class T> T atomicCAS(T* at, T expected, T value) {
  std::atomic_ref(*at).compare_exchange_strong(expected, value, relaxed);
  return expected;
}
template <class T> T peek(const T* word) { return std::atomic_ref(*const_cast<T*>(word)).load(relaxed); }

struct Launch { Dim grid; unsigned threads, shared_bytes, flush_subnormals; void** arguments; unsigned* sizes; unsigned count; };

// Returns false if the arguments do not have the number and sizes that the kernel declares.
template <class... Parameters> bool run(void (*kernel)(Parameters...), const Launch& launch) {
  const unsigned declared[] = {sizeof(Parameters)...};
  if (launch.count != sizeof...(Parameters) || memcmp(declared, launch.sizes, sizeof declared)) return false;
  const unsigned blocks = launch.grid.x * launch.grid.y, words = launch.shared_bytes / 8 + 1, guard = 64;
  const auto junk = 0xA5A5A5A5A5A5A5A5ull;  // Shared memory starts with whatever was there.
  std::vector<std::vector<unsigned long long>> shared(blocks, std::vector(words + guard, junk));
  std::vector<std::unique_ptr<std::barrier<>>> barriers;
  for (unsigned b = 0; b < blocks; ++b) barriers.push_back(std::make_unique<std::barrier<>>(launch.threads));
  {
    std::vector<std::jthread> threads;
    for (unsigned b = 0; b < blocks; ++b)
      for (unsigned t = 0; t < launch.threads; ++t)
        threads.emplace_back([&, b, t] {
#if defined(__SSE__)
          if (launch.flush_subnormals) _mm_setcsr(_mm_getcsr() | 0x8040);  // As -ftz=true does.
#endif
          threadIdx = {t, 0}, blockIdx = {b % launch.grid.x, b / launch.grid.x};
          blockDim = {launch.threads, 1}, gridDim = launch.grid;
          shared_words = shared[b].data(), block_barrier = barriers[b].get();
          [&]<size_t... I>(std::index_sequence<I...>) {
            kernel(*static_cast<Parameters*>(launch.arguments[I])...);
          }(std::index_sequence_for<Parameters...>());
        });
  }
  for (auto& memory : shared)
    for (unsigned i = words; i < words + guard; ++i)
      if (memory[i] != junk) return false;
  return true;
}
