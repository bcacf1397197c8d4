// Tensors of any element type and strides, read and written in chunks of CHUNK elements. All offsets count chunks.
// layout.py fills the structs.

#include "../_cuda/elements.cuh"

struct Divisor {
  u32 value, magic, shift;

  // Divides a number under 2³¹ in place, and returns the remainder.
  __device__ u32 split(u32& number) const {
    const u32 whole = number;
    number = (__umulhi(whole, magic) + whole) >> shift;
    return whole - number * value;
  }
};

struct Index {
  u32 outer, middle, inner;
};

struct Grid {
  Divisor middle, inner;

  __device__ Index at(u32 flat) const {
    const u32 last = inner.split(flat), second = middle.split(flat);
    return {flat, second, last};
  }
};

struct Strides {
  u32 outer, middle, inner;

  __device__ u64 to(Index at) const { return (u64)at.outer * outer + (u64)at.middle * middle + (u64)at.inner * inner; }
};

struct Floats {
  float values[CHUNK];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <class Type>
struct alignas(CHUNK / Type::PER_WORD < 4 ? 8 : 16) Chunk {
  static constexpr int WORDS = CHUNK / Type::PER_WORD;
  u32 words[WORDS];

  static __device__ Chunk of(const Floats& floats) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) chunk.words[i] = Type::pack(floats.values + i * Type::PER_WORD);
    return chunk;
  }

  __device__ Floats floats() const {
    Floats floats;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) Type::unpack(words[i], floats.values + i * Type::PER_WORD);
    return floats;
  }
};

// One access for each vector. A plain copy of the struct may be split into words.
template <class Type>
__device__ inline Chunk<Type> load(const Chunk<Type>* from) {
  Chunk<Type> chunk;
  u32* to = chunk.words;
  if constexpr (Chunk<Type>::WORDS == 2) {
    const uint2 vector = *reinterpret_cast<const uint2*>(from);
    to[0] = vector.x, to[1] = vector.y;
  } else {
#pragma unroll
    for (int i = 0; i < Chunk<Type>::WORDS / 4; ++i, to += 4) {
      const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
      to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
    }
  }
  return chunk;
}

template <class Type>
__device__ inline void store(Chunk<Type>* to, const Chunk<Type>& chunk) {
  const u32* from = chunk.words;
  static_assert(Chunk<Type>::WORDS <= 4, "an output's chunk is at most a vector");
  if constexpr (Chunk<Type>::WORDS == 2) {
    *reinterpret_cast<uint2*>(to) = uint2{from[0], from[1]};
  } else {
    *reinterpret_cast<uint4*>(to) = uint4{from[0], from[1], from[2], from[3]};
  }
}

template <class Type>
__device__ inline void store(Chunk<Type>* to, const Floats& floats) {
  store(to, Chunk<Type>::of(floats));
}

// As a baseline rounds what it keeps in a tensor between two operations.
template <class Type>
__device__ inline Floats rounded(const Floats& floats) {
  return Chunk<Type>::of(floats).floats();
}
