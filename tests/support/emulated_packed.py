"""The packed ops' one-kernel copy on the CPU, in the emulator of emulated.py."""

import ctypes
import functools
import subprocess
from pathlib import Path

import emulated

from kernelgate.cuda import compiler

BEFORE = """
#include "emulated_cuda.h"
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
using std::max;
static unsigned offered[1024];
static void meet() { __shfl_xor_sync(~0u, 0, 0); }
static int __popc(unsigned word) { return __builtin_popcount(word); }
static int __clz(unsigned word) { return __builtin_clz(word); }
unsigned __shfl_sync(unsigned, unsigned, int), __funnelshift_r(unsigned, unsigned, int);
static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned step) {
  offered[threadIdx.x] = value, meet();
  if (threadIdx.x % 32 >= step) value = offered[threadIdx.x - step];
  return meet(), value;
}
static unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = 0;
  offered[threadIdx.x] = vote, meet();
  for (int lane = 0; lane < 32; ++lane) votes |= offered[threadIdx.x / 32 * 32 + lane] << lane;
  return meet(), votes;
}
"""
AFTER = """
extern "C" bool run(unsigned blocks, unsigned threads, Problem** problem, unsigned size) {
  emulator::body = [=] { packed_vectors(**problem); };
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (size != sizeof(Problem) || !emulator::run_block()) return false;
  }
  return true;
}
"""


@functools.cache
def library(source, defines):
    text = BEFORE + "".join(f"#define {name} {value}\n" for name, value in defines) + compiler.read(source) + AFTER
    path = Path(emulated.workspace().name, f"packed{library.cache_info().misses}.so")
    command = ["g++", *emulated.FLAGS.split(), "-I", path.parent, "-o", path, "-x", "c++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(path)


class Kernel:
    def __init__(self, source, name, device, **defines):
        self.run = library(source, tuple(defines.items())).run
        self.run.restype = ctypes.c_bool

    def launch(self, blocks, threads, arguments, early):
        assert not early, "nothing in the kernel waits for earlier work"
        assert self.run(blocks, threads, ctypes.c_void_p(arguments.address), ctypes.sizeof(arguments._values[0]))
