# What kernelgate watches. docs/watchlist.md describes every key.

# `since` is where the scoreboard starts: here, for a team that began on CUDA 13.0, PyTorch 2.9 and Triton 3.5.
sources:
  cuda:          {kind: index, package: nvidia-cuda-runtime, since: "13.0", every: monthly}
  nvrtc:         {kind: index, package: nvidia-cuda-nvrtc, since: "13.0", every: monthly}
  cuda-toolkit:  {kind: redist, package: cuda-toolkit, url: "https://developer.download.nvidia.com/compute/cuda/redist/", every: monthly}
  cuda-notes:    {kind: notes, package: cuda-toolkit, url: "https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/index.html", every: monthly}

  torch:         {kind: index, package: torch, since: "2.9", every: monthly}
  torch-notes:   {kind: github, package: torch, repo: pytorch/pytorch, every: monthly}
  torch-nightly: {kind: index, package: torch, url: "https://download.pytorch.org/whl/nightly/cu130", follow_cuda: true, since: "2.9", every: weekly}
  torch-pulls:   {kind: pulls, repo: pytorch/pytorch, query: Blackwell, every: weekly}

  triton:         {kind: index, package: triton, since: "3.5", every: monthly}
  triton-notes:   {kind: github, package: triton, repo: triton-lang/triton, every: monthly}
  triton-nightly: {kind: index, package: triton, url: "https://download.pytorch.org/whl/nightly", since: "3.5", every: weekly}

  nccl:          {kind: feed, package: nvidia-nccl-cu13, url: "https://github.com/NVIDIA/nccl/releases.atom", tag: 'v(\d+\.\d+\.\d+)-\d+', every: monthly}
  nccl-wheels:   {kind: index, package: nvidia-nccl-cu13, since: "2.27", every: monthly}
  nccl-notes:    {kind: notes, package: nvidia-nccl-cu13, url: "https://docs.nvidia.com/deeplearning/nccl/release-notes/index.html", every: monthly}

  cutlass:       {kind: github, repo: NVIDIA/cutlass, every: monthly}
  nvidia-blog:   {kind: blog, url: "https://developer.nvidia.com/blog/feed/", every: weekly}

# Names that a release adds or removes are reported under the first family that they match, predicted or not.
families:
  tma:       ["cuTensorMap*", "CUtensorMap*", "CU_TENSOR_MAP_*", "*tensor_descriptor*", "*.tma", "*.tma.*", "*_tma*"]
  cluster:   ["*CLUSTER*", "*Cluster*", "*DSMEM*", "*Dsmem*"]
  allocator: ["cuMemPool*", "cudaMemPool*", "CU_MEMPOOL_*", "*MemPool*", "torch.cuda.memory.*"]
  groups:    ["*Cooperative*", "*COOPERATIVE*"]
  warp:      ["*_WARP_*", "cu*Warp*"]
  memory:    ["*AccessPolicy*", "*ACCESS_POLICY*", "*Persisting*", "*PERSISTING*", "*mbarrier*", "*SharedMemory*", "*SHARED_MEMORY*"]
  mma:       ["*wgmma*", "*tcgen05*", "*warpgroup_mma*"]
  dtype:     ["*_fp4*", "*_fp6*", "*_fp8*", "*.float4*", "*.float6*", "*.float8*"]
  flex:      ["torch.nn.attention.flex_attention*"]
  compile:   ["torch.compile*"]
  graphs:    ["cuGraph*", "cudaGraph*", "CU_GRAPH_*", "*Capture*", "torch.cuda.graph*", "torch.cuda.CUDAGraph*"]
  torch:     ["torch.nn.attention.*", "torch.distributed.fsdp*", "torch.*symmetric_memory*", "torch.*scaled*mm*"]
  nccl:      ["nccl*", "NCCL_*"]
  triton:    ["triton.language.*", "triton.experimental.*"]

# "Guessed" marks a name that was predicted and hadn't shipped by CUDA 13.5 and torch 2.14.
features:
  tma.swizzle_*:
    source: cuda
    priority: high
    why: "Stands for every swizzle that the stack's cuda.h declares, known or not"
    mentions: [TMA swizzle, swizzle mode]
    actions: ["Read its layout with kernelgate explain, and trial it on tiled kernels"]
  tma.swizzle_32b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_SWIZZLE_32B
    why: Narrow tiles without bank conflicts
    mentions: ["32B swizzle"]
    actions: [Use it for tiles with 32-byte rows]
  tma.swizzle_64b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_SWIZZLE_64B
    why: "64-byte rows without bank conflicts"
    mentions: ["64B swizzle"]
    actions: [Use it for tiles with 64-byte rows]
  tma.swizzle_128b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_SWIZZLE_128B
    why: The layout that wgmma reads fastest
    mentions: ["128B swizzle"]
    actions: [Use it for tiles with 128-byte rows]
  tma.swizzle_256b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_SWIZZLE_256B
    why: Guessed. It would allow wider tiles
    mentions: ["256B swizzle"]
    actions: [Use it for tiles with 256-byte rows]
  tma.swizzle_adaptive:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_SWIZZLE_ADAPTIVE
    why: Guessed. It would spare the choice of a swizzle
    mentions: [adaptive swizzle]
    actions: [Trial it against the fixed swizzles]
  tma.l2_promotion_*:
    source: cuda
    priority: high
    why: "Stands for every L2 promotion that the stack's cuda.h declares, known or not"
    mentions: [L2 promotion mode]
    actions: [Trial it on streaming loads]
  tma.l2_promotion_none:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_L2_PROMOTION_NONE
    why: TMA fetches only what a tile needs
    mentions: [L2 promotion]
    actions: [Use it as the baseline for the other promotions]
  tma.l2_promotion_64b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_L2_PROMOTION_L2_64B
    why: TMA fills L2 in pieces of 64 bytes
    mentions: ["64B L2 promotion"]
    actions: [Trial it on streaming loads]
  tma.l2_promotion_128b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_L2_PROMOTION_L2_128B
    why: TMA fills L2 in pieces of 128 bytes
    mentions: ["128B L2 promotion"]
    actions: [Trial it on streaming loads]
  tma.l2_promotion_256b:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_L2_PROMOTION_L2_256B
    why: TMA fills L2 in pieces of 256 bytes
    mentions: ["256B L2 promotion"]
    actions: [Trial it on streaming loads]
  tma.l2_promotion_persistent:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_L2_PROMOTION_PERSISTENT
    why: Guessed. Tiles would stay in L2
    mentions: [persistent L2 promotion]
    actions: [Trial it on weights that are read again]
  tma.rank_5:
    source: cuda
    priority: high
    symbol: cuTensorMapEncodeTiled
    why: "One descriptor for batched, blocked layouts"
    mentions: ["5D tensor map", tensor rank]
    actions: [Merge per-batch descriptors into one]
  tma.dtype_fp4:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B
    why: TMA unpacks 4-bit values as it loads
    mentions: ["16U4"]
    actions: [Load FP4 weights through TMA]
  tma.dtype_fp6:
    source: cuda
    priority: high
    symbol: CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B
    why: TMA unpacks 6-bit values as it loads
    mentions: ["16U6"]
    actions: [Load FP6 weights through TMA]

  cluster.size_2:
    source: cuda
    priority: medium
    symbol: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    why: Two blocks can share a tile or a row
    mentions: [cluster size 2, cluster size of 2]
    actions: [Trial clusters of 2 blocks on wide reductions]
  cluster.size_4:
    source: cuda
    priority: medium
    symbol: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    why: Four blocks can share a tile or a row
    mentions: [cluster size 4, cluster size of 4]
    actions: [Trial clusters of 4 blocks on wide reductions]
  cluster.size_8:
    source: cuda
    priority: medium
    symbol: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    why: The largest cluster that CUDA calls portable
    mentions: [cluster size 8, cluster size of 8]
    actions: [Trial clusters of 8 blocks on wide reductions]
  cluster.size_12:
    source: cuda
    priority: medium
    why: Whether a large cluster must be a power of two
    mentions: [cluster size 12, cluster size of 12]
    actions: [Trial clusters of 12 blocks on wide reductions]
  cluster.size_16:
    source: cuda
    priority: medium
    why: Rows twice as wide stay on chip
    mentions: [cluster size 16, cluster size of 16]
    actions: [Trial clusters of 16 blocks on wide reductions]
  cluster.size_32:
    source: cuda
    priority: medium
    why: Rows four times as wide would stay on chip
    mentions: [cluster size 32, cluster size of 32]
    actions: [Trial clusters of 32 blocks on wide reductions]
  cluster.dsmem:
    source: cuda
    priority: medium
    why: Blocks reduce together without a trip through global memory
    mentions: [distributed shared memory, DSMEM]
    actions: [Replace two-pass reductions with one cluster launch]
  cluster.preferred_dimension:
    source: cuda
    priority: medium
    symbol: CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION
    why: "Large clusters where they fit, and small ones on the SMs left over"
    mentions: [preferred cluster]
    actions: [Give cluster kernels a preferred size and a fallback]
  cluster.dynamic_dimension:
    source: cuda
    priority: medium
    symbol: cudaLaunchAttributeClusterDimensionDynamic
    why: Guessed. The driver would choose the size
    mentions: [dynamic cluster]
    actions: [Trial it against fixed sizes]
  cluster.memory_barrier:
    source: cuda
    priority: medium
    symbol: cudaClusterMemoryBarrier
    why: Guessed. A cheaper fence inside a cluster
    mentions: [cluster memory barrier]
    actions: [Trial it against mbarrier]
  cluster.dsmem_alloc:
    source: cuda
    priority: medium
    symbol: cudaDSMEMalloc
    why: Guessed. One allocation across a cluster
    mentions: [DSMEM allocation]
    actions: [Replace hand-mapped shared memory]

  allocator.pools:
    source: cuda
    priority: medium
    symbol: cuMemPoolCreate
    why: "Allocation in stream order, with no device-wide wait"
    mentions: [stream-ordered allocator, stream ordered memory, memory pool]
    actions: [Benchmark it against the caching allocator]
  allocator.cross_stream_reuse:
    source: cuda
    priority: medium
    symbol: CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC
    why: Memory freed on one stream serves another
    mentions: [opportunistic reuse]
    actions: [Measure peak memory with it on and off]
  allocator.managed_pools:
    source: cuda
    priority: medium
    symbol: CU_MEM_ALLOCATION_TYPE_MANAGED
    why: Pools of managed memory
    mentions: [managed memory pool]
    actions: [Pool the buffers that spill to the host]
  allocator.max_pool_size:
    source: cuda
    priority: medium
    symbol: CU_MEMPOOL_ATTR_MAX_POOL_SIZE
    why: A pool's limit can be read back
    mentions: [maximum pool size]
    actions: [Report pool limits beside memory use]

  groups.tile_reduce:
    source: cuda
    priority: medium
    why: Reductions over part of a block
    mentions: [cooperative groups, cooperative_groups]
    actions: [Rerun the reduction benchmarks]
  groups.grid_sync:
    source: cuda
    priority: medium
    symbol: cuLaunchCooperativeKernel
    why: A whole reduction in one launch
    mentions: [grid sync, cooperative launch]
    actions: [Trial one launch against two]
  groups.cluster_sync:
    source: cuda
    priority: medium
    why: A barrier across a cluster
    mentions: [cluster group, cluster sync]
    actions: [Rerun the cluster benchmarks]

  warp.shuffle:
    source: nvrtc
    priority: medium
    why: Registers swapped with no shared memory
    mentions: [__shfl, warp shuffle]
    actions: [Rerun the reduction benchmarks]
  warp.vote:
    source: nvrtc
    priority: medium
    why: A warp's predicates in one word
    mentions: [__ballot_sync, warp vote]
    actions: [Rerun the top-k benchmarks]
  warp.match:
    source: nvrtc
    priority: medium
    why: Lanes with equal keys find each other
    mentions: [__match_any_sync]
    actions: [Trial it in histograms]
  warp.redux:
    source: nvrtc
    priority: medium
    why: A warp reduction in one instruction
    mentions: [redux.sync, __reduce_add_sync]
    actions: [Trial it against shuffles]

  memory.cp_async:
    source: nvrtc
    priority: medium
    why: Loads to shared memory that bypass registers
    mentions: [cp.async, memcpy_async]
    actions: [Retune the number of pipeline stages]
  memory.mbarrier:
    source: nvrtc
    priority: medium
    why: Arriving and waiting as separate steps
    mentions: [mbarrier]
    actions: [Replace block barriers in pipelines]
  memory.l2_persistence:
    source: cuda
    priority: medium
    symbol: CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    why: A buffer that is read again stays in L2
    mentions: [L2 persistence, persisting L2]
    actions: [Trial it on buffers that fit L2]

  mma.wmma:
    source: nvrtc
    priority: medium
    why: "Tensor cores from portable C++"
    mentions: [WMMA]
    actions: [Keep it as the fallback for older GPUs]
  mma.sync:
    source: nvrtc
    priority: medium
    why: Tensor cores on operands in registers, for few rows
    mentions: [mma.sync]
    actions: [Rerun the FP4 benchmarks]
  mma.wgmma:
    source: nvrtc
    priority: medium
    why: Hopper's full matrix rate
    mentions: [wgmma]
    actions: [Rerun the matmul benchmarks]
  mma.tcgen05:
    source: nvrtc
    priority: medium
    why: Blackwell's full matrix rate
    mentions: [tcgen05, tensor memory]
    actions: [Add a tcgen05 variant to the matmuls]

  dtype.fp8:
    source: nvrtc
    priority: medium
    why: Conversion to FP8 in one instruction
    mentions: [cuda_fp8.h, E4M3]
    actions: [Fuse FP8 quantisation into the kernels before it]
  dtype.fp6:
    source: nvrtc
    priority: high
    why: Conversion to FP6 in one instruction
    mentions: [FP6, MXFP6]
    actions: [Replace software FP6 conversion, Check accuracy against FP8]
  dtype.fp4:
    source: nvrtc
    priority: high
    why: Conversion to FP4 in one instruction
    mentions: [FP4, NVFP4, MXFP4]
    actions: [Replace software FP4 conversion, Check accuracy against FP8]

  torch.fp8_matmul:
    source: torch
    priority: medium
    symbol: torch._scaled_mm
    why: Twice the matrix rate of bf16
    mentions: [scaled_mm]
    actions: [Trial FP8 for the largest linear layers]
  torch.fp4_dtype:
    source: torch
    priority: high
    symbol: torch.float4_e2m1fn_x2
    why: Packed FP4 weights as ordinary tensors
    mentions: [float4_e2m1fn_x2]
    actions: [Store FP4 weights in it instead of uint8]
  torch.fp4_cast:
    source: torch
    priority: high
    why: Quantising with no custom kernel
    mentions: [cast to float4, FP4 cast]
    actions: [Trial it against custom quantisation]
  torch.fp4_matmul:
    source: torch
    priority: high
    why: FP4 products from the vendor's library
    mentions: [NVFP4 GEMM, FP4 matmul, FP4 GEMM]
    actions: [Trial it against dequantise-and-multiply]
  torch.grouped_mm:
    source: torch
    priority: medium
    symbol: torch._grouped_mm
    why: All of a layer's experts in one product
    mentions: [grouped_mm, grouped GEMM]
    actions: [Tune mixtures of experts again]
  torch.cudnn_attention:
    source: torch
    priority: medium
    symbol: torch.backends.cuda.enable_cudnn_sdp
    why: Often the fastest dense attention
    mentions: [cuDNN attention, cuDNN SDPA]
    actions: [Trial it against the flash back end]
  torch.varlen_attention:
    source: torch
    priority: medium
    symbol: torch.nn.attention.varlen.varlen_attn
    why: Packed sequences with no padding
    mentions: [varlen]
    actions: [Trial it against document masks]
  torch.fsdp2:
    source: torch
    priority: medium
    symbol: torch.distributed.fsdp.fully_shard
    why: Sharding by parameter
    mentions: [FSDP2]
    actions: [Plan the move from FSDP1]
  torch.symmetric_memory:
    source: torch
    priority: medium
    symbol: torch.distributed._symmetric_memory
    why: Kernels that reach other GPUs' memory
    mentions: [symmetric memory]
    actions: [Trial it for small all-reduces]
  torch.fp6_dtype:
    source: torch
    priority: high
    symbol: "torch.float6_*"
    why: Guessed. FP6 as ordinary tensors
    mentions: [float6]
    actions: [Store FP6 weights in it, Check its rounding against your packing]
  torch.fp6_quantization:
    source: torch
    priority: high
    symbol: torch.quantization.fp6
    why: Guessed. FP6 quantisation in torch itself
    mentions: [FP6 quantization]
    actions: [Compare it with custom FP6 layers]
  torch.blackwell_switch:
    source: torch
    priority: medium
    symbol: torch.set_blackwell_optimizations
    why: Guessed. One switch for Blackwell paths
    mentions: [Blackwell optimizations]
    actions: [Rerun the benchmarks with it on]

  compile.inductor:
    source: torch
    priority: medium
    symbol: "torch._inductor['default']"
    why: Compiled blocks and decoding steps in a tuned model
    mentions: [regional compilation]
    actions: [Tune the model again]
  compile.max_autotune:
    source: torch
    priority: high
    symbol: "torch._inductor['max-autotune']"
    why: Generated matmuls with fused epilogues
    mentions: [max-autotune]
    actions: [Compare compile time and speed with the default mode]
  compile.lite:
    source: torch
    priority: high
    symbol: "torch._inductor['lite']"
    why: Compiling only the regions that you choose
    mentions: [lite mode]
    actions: [Try it where compile time hurts]
  compile.blackwell_mode:
    source: torch
    priority: high
    symbol: "torch._inductor['max-autotune-blackwell']"
    why: Guessed. A mode tuned for Blackwell
    mentions: [max-autotune-blackwell]
    actions: [Trial it against max-autotune]
  compile.blackwell_backend:
    source: torch
    priority: high
    symbol: "torch._dynamo.backends.*['inductor-blackwell']"
    why: Guessed. A back end for Blackwell
    mentions: [inductor-blackwell]
    actions: [Trial it against Inductor]

  flex.block_sparse:
    source: torch
    priority: medium
    symbol: torch.nn.attention.flex_attention.create_block_mask
    why: Masked blocks cost nothing
    mentions: [BlockMask, block sparse]
    actions: [Cache block masks between steps]
  flex.use_tma:
    source: torch
    priority: high
    symbol: "torch.nn.attention.flex_attention.FlexKernelOptions(USE_TMA=)"
    why: FlexAttention loads its tiles through TMA
    mentions: [USE_TMA]
    actions: [Trial it with larger blocks]
  flex.prescale_qk:
    source: torch
    priority: medium
    symbol: "torch.nn.attention.flex_attention.FlexKernelOptions(PRESCALE_QK=)"
    why: One multiplication fewer for each score
    mentions: [PRESCALE_QK]
    actions: ["Trial it, and check the accuracy"]
  flex.flash_backend:
    source: torch
    priority: medium
    symbol: "torch.nn.attention.flex_attention.FlexKernelOptions(BACKEND=)"
    why: FlashAttention's kernels with FlexAttention's masks
    mentions: [FlashAttention-4, FA4]
    actions: ["Install its library, and trial it against the Triton back end"]
  flex.fp8:
    source: torch
    priority: medium
    why: Attention at the FP8 matrix rate
    mentions: [FP8 FlexAttention, FP8 attention]
    actions: ["Trial it, and check the accuracy"]
  flex.dtype_argument:
    source: torch
    priority: medium
    symbol: "torch.nn.attention.flex_attention.flex_attention(dtype=)"
    why: Guessed. A lower precision inside the kernel
    mentions: [FlexAttention dtype]
    actions: ["Trial it, and check the accuracy"]
  flex.sparse_pattern:
    source: torch
    priority: medium
    symbol: "torch.nn.attention.flex_attention.flex_attention(sparse_pattern=)"
    why: Guessed. Ready-made sparse masks
    mentions: [sparse_pattern]
    actions: [Trial it against block masks]
  flex.blackwell_tc:
    source: torch
    priority: medium
    symbol: "torch.nn.attention.flex_attention.flex_attention(use_blackwell_tc=)"
    why: Guessed. A switch for Blackwell's tensor cores
    mentions: [use_blackwell_tc]
    actions: [Rerun the attention benchmarks with it on]

  graphs.capture:
    source: torch
    priority: medium
    symbol: torch.cuda.graph
    why: Many launches for the cost of one
    mentions: [CUDA graph, CUDA graphs]
    actions: [Capture the steps that are bound by launches]
  graphs.multi_stream:
    source: torch
    priority: medium
    why: Parallel branches in one graph
    mentions: [multi-stream capture]
    actions: [Capture independent work on several streams]
  graphs.update:
    source: cuda
    priority: medium
    symbol: cuGraphExecUpdate
    why: New arguments with no new capture
    mentions: [graph update]
    actions: [Update graphs instead of capturing them again]
  graphs.automatic:
    source: torch
    priority: medium
    symbol: "torch.cuda.graph(mode=)"
    why: Guessed. Capture with no changes to the code
    mentions: [automatic graph capture]
    actions: [Compare it with capture by hand]

  nccl.all_reduce:
    source: nccl
    priority: high
    symbol: ncclAllReduce
    why: The cost of every data-parallel step
    mentions: [AllReduce, all-reduce]
    actions: [Rerun the all-reduce benchmark]
  nccl.alltoall:
    source: nccl
    priority: high
    symbol: ncclAlltoAll
    why: Expert routing in one call
    mentions: [AlltoAll, all-to-all]
    actions: [Replace grouped sends and receives]
  nccl.symmetric_windows:
    source: nccl
    priority: high
    symbol: ncclCommWindowRegister
    why: Lower latency for small messages
    mentions: [window registration, symmetric kernels]
    actions: [Register the buffers of small collectives]
  nccl.nvls:
    source: nccl
    priority: high
    why: Reductions inside the NVLink switch
    mentions: [NVLS, NVLink SHARP]
    actions: [Rerun the all-reduce benchmark with it on and off]
  nccl.nvlink_c2c:
    source: nccl
    priority: high
    why: A fast path between CPU and GPU
    mentions: [C2C]
    actions: [Rerun the collectives on Grace systems]

  triton.kernel:
    source: triton
    priority: medium
    symbol: triton.jit
    why: Triton works at all on this GPU and driver
    mentions: [new GPU architecture]
    actions: [Trial the Triton variants]
  triton.tma:
    source: triton
    priority: high
    symbol: triton.tools.tensor_descriptor.TensorDescriptor
    why: Tensor descriptors compile to TMA
    mentions: [tensor descriptor, tensor descriptors]
    actions: [Move tiled kernels to descriptors]
  triton.warp_specialize:
    source: triton
    priority: medium
    symbol: "triton.language.range(warp_specialize=)"
    why: Loads and arithmetic in separate warps
    mentions: [warp specialization, warp_specialize]
    actions: [Trial it on persistent matmuls]
  triton.tcgen05:
    source: triton
    priority: medium
    symbol: triton.experimental.gluon.language.nvidia.blackwell.tcgen05_mma
    why: Blackwell's tensor cores from Triton
    mentions: [MMAv5]
    actions: [Retune block sizes on Blackwell]
  triton.dot_scaled_fp4:
    source: triton
    priority: high
    symbol: triton.language.dot_scaled
    why: Block-scaled FP4 products on the tensor cores
    mentions: [dot_scaled]
    actions: [Trial it against dequantise-and-multiply]
  triton.dot_scaled_fp6:
    source: triton
    priority: high
    why: Block-scaled FP6 products on the tensor cores
    mentions: [e3m2, e2m3]
    actions: [Trial it against dequantise-and-multiply]
  triton.gluon:
    source: triton
    priority: medium
    symbol: triton.experimental.gluon
    why: Layouts and barriers by hand
    mentions: [Gluon]
    actions: [Port the kernels that the compiler holds back]
  triton.block_pointers:
    source: triton
    priority: medium
    symbol: triton.language.make_block_ptr
    why: "Older kernels use them, and they are on the way out"
    mentions: [block pointer, block pointers]
    actions: [Move to tensor descriptors before they go]

  notes.profiling:
    priority: low
    why: New things to measure
    mentions: [profiling metrics, new metrics, CUPTI]
    actions: [See whether a new metric explains a slow kernel]
  notes.conveniences:
    priority: low
    why: Code that can be deleted
    mentions: [convenience API, new API, new APIs]
    actions: [Replace local helpers]
  notes.documentation:
    priority: low
    why: Behaviour that is newly written down
    mentions: [programming guide, tuning guide]
    actions: [Read what changed]

ops: [kernelgate.kernels]

benchmarks: ["stack.*"]

limits: {job_seconds: 300, candidates_gb: 20}
