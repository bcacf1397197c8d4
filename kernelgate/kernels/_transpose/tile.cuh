// What the transposes share: elements as raw bits, and which tile is whose. Needs BYTES, an element's size.

#include "../_cuda/basics.cuh"

#if BYTES == 2
using Element = Half;
#else
using Element = u32;
#endif

constexpr int PER_VECTOR = 16 / BYTES;

template <int COUNT>
struct alignas(COUNT * BYTES) Pack {
  Element at[COUNT];
};
using Vector = Pack<PER_VECTOR>;

template <int COUNT>
__device__ inline void store(Element* to, Pack<COUNT> pack) {
  if constexpr (COUNT == 1) {
    *to = pack.at[0];
  } else {  // in C++, a vector that was put together from elements is stored as four words
    const u32* words = reinterpret_cast<const u32*>(&pack);
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

// Hides where a global address came from, or the compiler saves a register by working it out anew for each access.
template <class T>
__device__ inline T* settled(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The input, and how many tiles cover one of its matrices.
struct Shape {
  i64 batch, rows, cols;
  u32 down, across;
};

// Where a tile starts. Neighbouring blocks go down the input, so along the output: memory minds scattered writes more
// than scattered reads.
struct Corner {
  i64 matrix, row, col;

  __device__ Corner(const Shape& shape, u32 tile, u32 height, u32 width)
      : matrix(tile / shape.down / shape.across),
        row(i64(tile % shape.down) * height),
        col(i64(tile / shape.down % shape.across) * width) {}

  __device__ i64 in_input(const Shape& shape) const { return (matrix * shape.rows + row) * shape.cols + col; }
  __device__ i64 in_output(const Shape& shape) const { return (matrix * shape.cols + col) * shape.rows + row; }
};
