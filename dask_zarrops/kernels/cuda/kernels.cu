// The CUDA kernels. The file includes no header, so that NVRTC compiles it as it is.
//
// CuPy compiles with -ftz=true, under which subnormal floats compare equal to zero. So values are
// ordered by their keys (see keys.py), and float arithmetic only ever makes a guess or a sum.
//
// Every kernel starts with the values, their number, and which of them to take: null for all.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

#ifdef __CUDACC__
extern __shared__ u64 shared_words[];
template <class T> __device__ inline T peek(const T* word) { return *(const volatile T*)word; }
#endif

#define KERNEL __global__ void __launch_bounds__(1024)

// ---- Keys

__device__ inline u32 key_of(u32 v) { return v; }
__device__ inline u64 key_of(u64 v) { return v; }
__device__ inline u32 key_of(i32 v) { return (u32)v ^ 0x80000000u; }
__device__ inline u64 key_of(i64 v) { return (u64)v ^ 0x8000000000000000ull; }
__device__ inline u32 key_of(f32 v) {
  const u32 bits = __float_as_uint(v);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}
__device__ inline u64 key_of(f64 v) {
  const u64 bits = (u64)__double_as_longlong(v);
  return bits >> 63 ? ~bits : bits | 0x8000000000000000ull;
}

template <class T> __device__ inline f64 widen(T v) { return (f64)v; }
template <> __device__ inline f64 widen(f32 v) {
  const u32 bits = __float_as_uint(v);
  if (bits & 0x7F800000u) return (f64)v;
  return (f64)(bits & 0x7FFFFFu) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

// The last of `count` sorted keys that is at most `key`, or 0.
template <class K> __device__ inline int last_at_most(const K* sorted, int count, K key) {
  int found = 0;
  while (count > 1) {
    const int step = count / 2;
    if (key >= sorted[found + step]) found += step;
    count -= step;
  }
  return found;
}

// ---- Walking a block

template <class T> struct alignas(16) Pack { T values[16 / sizeof(T)]; };

__device__ inline i64 thread_rank() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return (i64)gridDim.x * blockDim.x; }

// Gives each value to one thread of the grid's row, with 16-byte loads between the unaligned ends.
template <class T, class Visit, class Stop>
__device__ inline void for_each(const T* values, i64 n, const u8* keep, Visit visit, Stop stop) {
  if (keep) {
    for (i64 i = thread_rank(); i < n && !stop(); i += thread_count())
      if (keep[i]) visit(values[i]);
    return;
  }
  const int width = 16 / sizeof(T);
  i64 head = (i64)((16 - (u64)values % 16) % 16 / sizeof(T));
  if (head > n) head = n;
  const i64 packs = (n - head) / width;
  for (i64 i = thread_rank(); i < head; i += thread_count()) visit(values[i]);
  for (i64 i = head + packs * width + thread_rank(); i < n; i += thread_count()) visit(values[i]);
  const Pack<T>* body = (const Pack<T>*)(values + head);
  for (i64 i = thread_rank(); i < packs && !stop(); i += thread_count()) {
    const Pack<T> pack = body[i];
#pragma unroll
    for (int j = 0; j < width; ++j) visit(pack.values[j]);
  }
}

template <class T, class Visit>
__device__ inline void for_each(const T* values, i64 n, const u8* keep, Visit visit) {
  for_each(values, n, keep, visit, [] { return false; });
}

// For kernels that need each value's position.
template <class Visit> __device__ inline void for_each_place(i64 n, const u8* keep, Visit visit) {
  for (i64 i = thread_rank(); i < n; i += thread_count())
    if (!keep || keep[i]) visit(i);
}

// Combines one value from each thread of the block, whose size is a power of two.
template <class V, class Combine> __device__ inline V block_reduce(V value, Combine combine) {
  V* cells = (V*)shared_words;
  cells[threadIdx.x] = value;
  __syncthreads();
  for (u32 half = blockDim.x / 2; half; half /= 2) {
    if (threadIdx.x < half) cells[threadIdx.x] = combine(cells[threadIdx.x], cells[threadIdx.x + half]);
    __syncthreads();
  }
  const V result = cells[0];
  __syncthreads();
  return result;
}

// ---- Counting

// Counts slot_of(value) into 64-bit totals; a negative slot is not counted.
//
// Each row of the grid counts one `window` of slots in shared memory, or, when window is 0,
// straight into the totals. Small windows are held in `copies` columns, one for each lane of a
// warp, so that lanes never meet on a counter or a bank. A run of one slot stays in a register.
// The launch keeps n below 2^32, so the shared counters cannot overflow.
template <class T, class SlotOf>
__device__ inline void tally(const T* values, i64 n, const u8* keep, int window, int copies,
                             u64* totals, SlotOf slot_of) {
  u32* counters = (u32*)shared_words;
  for (int i = threadIdx.x; i < window * copies; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  const int first = blockIdx.y * window, column = threadIdx.x % copies;
  int last = -1;
  u32 run = 0;
  auto flush = [&] {
    if (window == 0) {
      if (last >= 0) atomicAdd(totals + last, (u64)run);
    } else if ((u32)(last - first) < (u32)window) {
      atomicAdd(counters + (last - first) * copies + column, run);
    }
  };
  for_each(values, n, keep, [&](T value) {
    const int slot = slot_of(value);
    if (slot != last) {
      flush();
      last = slot;
      run = 0;
    }
    ++run;
  });
  flush();
  __syncthreads();
  for (int i = threadIdx.x; i < window; i += blockDim.x) {
    u64 count = 0;
    for (int c = 0; c < copies; ++c) count += counters[i * copies + ((c + i) & (copies - 1))];
    if (count) atomicAdd(totals + first + i, count);
  }
}

template <class T>
KERNEL count_values(const T* __restrict__ values, i64 n, const u8* keep, int window, int copies,
                    u64* totals) {
  tally(values, n, keep, window, copies, totals, [](T value) { return (int)value; });
}

// See cuts.py. A scale of 0 means that the edges are uneven, and are searched.
template <class T, class W, class K>
__device__ inline int slot_among(T value, const K* cuts, int count, W origin, W scale) {
  if (value != value) return 0;
  const K key = key_of(value);
  int nearest;
  if (scale != 0) {
    const W position = ((W)value - origin) * scale + (W)0.5, top = (W)(count - 1);
    nearest = position > 0 ? (int)(position < top ? position : top) : 0;
  } else {
    nearest = last_at_most(cuts, count, key);
  }
  return nearest + (key >= cuts[nearest]);
}

template <class T, class W, class K>
KERNEL count_slots(const T* __restrict__ values, i64 n, const u8* keep, int window, int copies,
                   u64* totals, const K* __restrict__ cuts, int count, W origin, W scale) {
  tally(values, n, keep, window, copies, totals,
        [&](T value) { return slot_among(value, cuts, count, origin, scale); });
}

template <class T, class W, class K>
KERNEL find_slots(const T* __restrict__ values, i64 n, const u8* keep, u32* slots,
                  const K* __restrict__ cuts, int count, W origin, W scale) {
  for_each_place(n, keep, [&](i64 i) { slots[i] = slot_among(values[i], cuts, count, origin, scale); });
}

// Adds each weight to its slot, or 1 if the weights are null. The first `window` slots are summed in
// shared memory first.
template <class S>
KERNEL add_at(const u32* __restrict__ slots, i64 n, const u8* keep, const S* __restrict__ weights,
              int window, S* sums) {
  S* local = (S*)shared_words;
  for (int i = threadIdx.x; i < window; i += blockDim.x) local[i] = 0;
  __syncthreads();
  u32 last = 0;
  S run = 0;
  auto flush = [&] {
    if (run != 0) atomicAdd(last < (u32)window ? local + last : sums + last, run);
  };
  for_each_place(n, keep, [&](i64 i) {
    if (slots[i] != last) {
      flush();
      last = slots[i];
      run = 0;
    }
    run += weights ? weights[i] : (S)1;
  });
  flush();
  __syncthreads();
  for (int i = threadIdx.x; i < window; i += blockDim.x)
    if (local[i] != 0) atomicAdd(sums + i, local[i]);
}

// Raises each slot to the greatest of its keys. Most keys raise nothing, so it looks first.
template <class K>
KERNEL raise_at(const u32* __restrict__ slots, i64 n, const u8* keep, const K* __restrict__ keys,
                K* greatest) {
  for_each_place(n, keep, [&](i64 i) {
    if (keys[i] > peek(greatest + slots[i])) atomicMax(greatest + slots[i], keys[i]);
  });
}

// Counts each bit pattern in an open-addressed table of `size` entries, a power of two. A free entry
// has the pattern 0, so zeros are counted in an extra one at the end. Once `used` passes half the
// size the table is given up, and the host must see from its length that it is incomplete.
template <class T>
KERNEL count_distinct(const T* __restrict__ values, i64 n, const u8* keep, u64* patterns,
                      u64* counts, u32 size, u32* used) {
  T last = 0;
  u64 run = 0;
  u32 loads = 0;
  auto is_full = [&] { return peek(used) > size / 2; };
  auto flush = [&] {
    if (!run) return;
    const u64 pattern = last;
    u32 at = size;
    if (pattern) {
      at = (u32)((pattern ^ pattern >> 32) * 0x9E3779B97F4A7C15ull >> 32) & (size - 1);
      for (;; at = (at + 1) & (size - 1)) {
        u64 there = peek(patterns + at);
        if (!there && !(there = atomicCAS(patterns + at, 0ull, pattern))) atomicAdd(used, 1u);
        if (!there || there == pattern) break;
        if (is_full()) return;
      }
    }
    atomicAdd(counts + at, run);
  };
  auto visit = [&](T value) {
    if (value != last) {
      flush();
      last = value;
      run = 0;
    }
    ++run;
  };
  for_each(values, n, keep, visit, [&] { return ++loads % 64 == 0 && is_full(); });
  flush();
}

// Adds pairs to a list with room for `room`, in any order. `length` counts those that did not fit too.
template <class T>
KERNEL append_pairs(const T* __restrict__ firsts, i64 n, const u8* keep,
                    const T* __restrict__ seconds, T* pairs, u64 room, u64* length) {
  for_each_place(n, keep, [&](i64 i) {
    const u64 at = atomicAdd(length, 1ull);
    if (at < room) pairs[2 * at] = firsts[i], pairs[2 * at + 1] = seconds[i];
  });
}

// ---- Extremes and moments

template <class T>
KERNEL widen_all(const T* __restrict__ values, i64 n, const u8* keep, f64* out) {
  for_each_place(n, keep, [&](i64 i) { out[i] = widen(values[i]); });
}

// out: the least and the greatest key of the values that are not NaN, and whether any is NaN.
template <class T>
KERNEL extremes(const T* __restrict__ values, i64 n, const u8* keep, u64* out) {
  u64 least = ~0ull, greatest = 0, has_nan = 0;
  for_each(values, n, keep, [&](T value) {
    has_nan |= value != value;
    if (value != value) return;
    const u64 key = key_of(value);
    if (key < least) least = key;
    if (key > greatest) greatest = key;
  });
  least = block_reduce(least, [](u64 a, u64 b) { return a < b ? a : b; });
  greatest = block_reduce(greatest, [](u64 a, u64 b) { return a > b ? a : b; });
  has_nan = block_reduce(has_nan, [](u64 a, u64 b) { return a | b; });
  if (threadIdx.x == 0) {
    atomicMin(out, least);
    atomicMax(out + 1, greatest);
    atomicMax(out + 2, has_nan);
  }
}

// For each block of threads: how many values are not NaN, and the sum of their differences from the
// mean of `around` (a count and a sum), squared if asked. No atomics, so the order of additions is fixed.
template <class T>
KERNEL deviations(const T* __restrict__ values, i64 n, const u8* keep, const f64* around,
                  int squared, f64* out) {
  const f64 centre = around[0] > 0 ? around[1] / around[0] : 0;
  u32 count = 0;
  f64 total = 0;
  for_each(values, n, keep, [&](T value) {
    if (value != value) return;
    const f64 difference = widen(value) - centre;
    total += squared ? difference * difference : difference;
    ++count;
  });
  auto add = [](f64 a, f64 b) { return a + b; };
  const f64 counted = block_reduce((f64)count, add);
  total = block_reduce(total, add);
  if (threadIdx.x == 0) {
    out[2 * blockIdx.x] = counted;
    out[2 * blockIdx.x + 1] = total;
  }
}

// ---- Quantile passes

template <class T, class K>
KERNEL count_keys(const T* __restrict__ values, i64 n, const u8* keep, int window, int copies,
                  u64* totals, const K* __restrict__ lows, const K* __restrict__ highs,
                  const K* __restrict__ shifts, const i64* __restrict__ offsets, int ranges,
                  K* least, K* greatest) {
  int current = -1;
  K low = 0, high = 0;
  auto flush = [&] {
    if (current < 0) return;
    atomicMin(least + current, low);
    atomicMax(greatest + current, high);
  };
  tally(values, n, keep, window, copies, totals, [&](T value) {
    const K key = key_of(value);
    const int r = last_at_most(lows, ranges, key);
    if (key < lows[r] || key > highs[r]) return -1;
    if (r != current) {
      flush();
      current = r;
      low = high = key;
    }
    if (key < low) low = key;
    if (key > high) high = key;
    return (int)(offsets[r] + ((key - lows[r]) >> shifts[r]));
  });
  flush();
}

// Adds the keys in the ranges to a list, as append_pairs does.
template <class T, class K>
KERNEL select_keys(const T* __restrict__ values, i64 n, const u8* keep, const K* __restrict__ lows,
                   const K* __restrict__ highs, int ranges, K* out, u64 room, u64* length) {
  for_each(values, n, keep, [&](T value) {
    const K key = key_of(value);
    const int r = last_at_most(lows, ranges, key);
    if (key < lows[r] || key > highs[r]) return;
    const u64 at = atomicAdd(length, 1ull);
    if (at < room) out[at] = key;
  });
}

// The span that holds each key among those of its cell, or -1. See KeySpans in keys.py.
template <class K>
KERNEL find_spans(const u32* __restrict__ cells, i64 n, const u8* keep, const K* __restrict__ keys,
                  const i64* __restrict__ firsts, const K* __restrict__ lows,
                  const K* __restrict__ highs, i64* found) {
  for_each_place(n, nullptr, [&](i64 i) {
    found[i] = -1;
    if (keep && !keep[i]) return;
    const i64 first = firsts[cells[i]], count = firsts[cells[i] + 1] - first;
    if (!count) return;
    const i64 span = first + last_at_most(lows + first, (int)count, keys[i]);
    if (keys[i] >= lows[span] && keys[i] <= highs[span]) found[i] = span;
  });
}

// ---- The fill check

template <class T>
KERNEL find_other(const T* __restrict__ values, i64 n, const u8* keep, T fill, u32* found) {
  bool other = false;
  u32 loads = 0;
  for_each(values, n, keep, [&](T value) { other |= value != fill; },
           [&] { return other || (++loads % 8 == 0 && peek(found)); });
  if (other && !peek(found)) atomicMax(found, 1u);
}
