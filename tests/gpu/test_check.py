"""The whole loop on a Hopper GPU. Run these by themselves: trials wait for an idle GPU."""

import importlib.util
import json

from kernelgate.flags import graphs
from kernelgate.probes import flex

EXPECTED = {
    "supported": """tma.swizzle_none tma.swizzle_32b tma.swizzle_64b tma.swizzle_128b cluster.size_2 cluster.size_4
        cluster.size_8 cluster.size_12 cluster.size_16 cluster.dsmem dtype.fp8 torch.fp8_matmul torch.fp4_dtype
        flex.block_sparse flex.use_tma flex.prescale_qk triton.kernel triton.tma""",
    "unsupported": """tma.swizzle_128b_atom_32b tma.swizzle_128b_atom_32b_flip_8b tma.swizzle_128b_atom_64b
        cluster.size_32 torch.fp4_cast torch.fp4_matmul""",
    "emulated": "dtype.fp4 dtype.fp6 triton.dot_scaled_fp4",
    "absent": "tma.swizzle_256b tma.swizzle_adaptive torch.fp6_dtype",
}

USER = """
    import os, torch, kernelgate
    from kernelgate.kernels import softmax
    for shape in ((32768, 4096), (1024, 131072), (1024, 30522)):
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        with torch.profiler.profile() as profile:
            out = softmax(x)
            torch.cuda.synchronize()
        torch.testing.assert_close(out, x.float().softmax(-1).bfloat16(), rtol=0.01, atol=0)
        launched = {event.name for event in profile.events() if event.name.startswith("softmax_")}
        print(softmax.chosen(x), *launched or ["torch"])
"""


def test_the_probes_give_hoppers_answers(checked):
    project, report = checked
    probes = {probe["feature"]: probe for probe in report["probes"]}
    expected = {name: status for status, names in EXPECTED.items() for name in names.split()}
    assert {name: probes[name]["status"] for name in expected} == expected
    assert {name for name, value in project.flags().items() if value and name in expected} == set(
        EXPECTED["supported"].split()
    )
    assert [probes[f"cluster.size_{size}"]["details"]["portable"] for size in (8, 12, 16)] == [True, False, False]
    assert probes["tma.swizzle_128b"]["details"]["layout"] == [piece ^ piece // 8 % 8 for piece in range(256)]
    if not importlib.util.find_spec("flash_attn"):
        assert probes["flex.flash_backend"]["status"] in ("unknown", "absent")


def test_a_new_process_launches_the_promoted_kernels(checked):
    project, _ = checked
    assert project.python(USER).stdout.splitlines()[:2] == ["block softmax_block", "cluster softmax_cluster"]


def test_each_winner_serves_its_cases_in_a_new_process(checked):
    project, _ = checked
    program = """
        import json, os, torch, warnings, kernelgate.kernels
        from kernelgate.flags import graphs, lookup
        from kernelgate.trials import runs
        from kernelgate.trials.calls import Call

        warnings.simplefilter("error", kernelgate.FlagsWarning)
        gpu, served = torch.device("cuda:0"), {}
        won, side = json.load(open(os.environ["WON"])), torch.cuda.Stream()
        for op in lookup.registry.values():
            for call in (Call.make(op, case, gpu) for case in op.spec.cases):
                if (variant := call.run(op.chosen)) != "baseline":
                    ours, theirs = (runs.run(op, function, call.copy(), gpu) for function in (op, op.baseline))
                    runs.compare(op, call, ours, theirs, gpu)
                    served.setdefault(op.name, {}).setdefault(call.run(op.bucket), []).append(variant)
                if (entry := graphs.entry(call.run(op.bucket))) in won.get(op.name, {}):
                    given, graph = call.copy(), torch.cuda.CUDAGraph()
                    with torch.cuda.stream(side):
                        side.wait_stream(torch.cuda.default_stream())
                        runs.run(op, op, call.copy(), gpu)
                    try:
                        with torch.cuda.graph(graph, stream=side):
                            bucket, variant = call.run(op.bucket), call.run(op.chosen)
                            ours = runs.start(op, op, given)
                    except Exception as error:
                        raise AssertionError(f"{op.name} in {entry}") from error
                    graph.replay()
                    runs.compare(op, call, ours, runs.run(op, op.baseline, call.copy(), gpu), gpu)
                    served.setdefault(op.name, {}).setdefault(bucket, []).append(variant)
        print(json.dumps(served))
    """
    won = {name: flag for name, flag in project.flags().items() if isinstance(flag, dict)}
    served = json.loads(project.python(program, WON=str(project.write("won.json", json.dumps(won)))).stdout)
    assert any(graphs.is_entry(bucket) for flag in won.values() for bucket in flag)
    assert [(op, b) for op, flag in won.items() for b in flag if flag[b] not in served.get(op, {}).get(b, [])] == []


def test_the_winners_serve_fp32_arguments_under_autocast(checked):
    project, _ = checked
    program = """
        import torch
        from kernelgate.kernels import attention, linear_cross_entropy, swiglu
        draw = lambda *shape: torch.randn(shape, device="cuda", requires_grad=True)
        labels = torch.zeros(640, dtype=torch.long, device="cuda")
        calls = [
            (attention, [draw(2, heads, 4096, 128) for heads in (8, 2, 2)], {"causal": True, "window": 1024}),
            (linear_cross_entropy, (draw(640, 2048), draw(32000, 2048), labels), {}),
            (swiglu, (draw(8192, 8192).bfloat16(), draw(8192, 8192).bfloat16()), {}),
        ]
        with torch.autocast("cuda", torch.bfloat16):
            for op, args, kwargs in calls:
                torch.testing.assert_close(op(*args, **kwargs), op.baseline(*args, **kwargs), rtol=0.03, atol=0.03)
                print(op.chosen(*args, **kwargs) != "baseline")
    """
    assert project.python(program).stdout.split() == ["True"] * 3


def test_no_bundled_variant_fails_and_the_flags_reach_matmul(checked):
    project, report = checked
    assert report["errors"] == []
    assert [row for row in report["trials"] if row["status"] in ("wrong", "crashed", "timeout")] == []
    program = """
        import torch
        from kernelgate.kernels import MatmulHeuristicResult, matmul
        a = torch.ones(256, 256, device="cuda", dtype=torch.float16)
        print(matmul.chosen(a, a, enable_streamk=True), MatmulHeuristicResult(256, 256, 256).variant())
    """
    assert project.python(program).stdout == "wgmma_stream_k wgmma\n"


def test_each_op_that_torch_is_far_behind_on_has_a_winner(checked):
    project, _ = checked
    flags = project.flags()
    ops = "attention packed_merge packed_split quantize quantized_linear reduce_sum softmax topk transpose"
    assert [op for op in ops.split() if not flags[f"kernelgate.{op}"]] == []


def test_with_the_cluster_flags_off_wide_rows_take_another_path(checked):
    project, _ = checked
    ran = project.python(USER, KERNELGATE_OVERRIDE="cluster.*=off").stdout.splitlines()
    assert ran[:2] == ["block softmax_block", "two_pass softmax_two_pass"]
    assert "cluster" not in ran[2]


def test_a_first_lookup_inside_torch_compile_finds_the_same_flags(checked):
    project, _ = checked
    program = """
        import torch
        from kernelgate.kernels import softmax
        x = torch.compile(torch.sin)(torch.randn(1024, 131072, device="cuda", dtype=torch.bfloat16))
        compiled = torch.compile(softmax, fullgraph=True)
        compiled(x)
        with torch.profiler.profile() as profile:
            compiled(x)
            torch.cuda.synchronize()
        print("softmax_cluster" in {event.name for event in profile.events()})
    """
    assert project.python(program).stdout == "True\n"


def test_a_second_check_flips_nothing_and_reruns_no_trial(checked):
    project, _ = checked
    report = project.json("check", "--offline")
    assert [report[key] for key in ("probes", "trials", "flips", "benchmarks")] == [[]] * 4


def test_the_evidence_holds_clocks_registers_and_compile_time(checked):
    project, _ = checked
    [entry] = project.json("explain", "softmax")
    assert all(row["details"]["clocks"][0]["sm_mhz"] > 0 for row in entry["timings"] if row["status"] == "done")
    for variant in ("one_pass", "cluster"):
        details = next(
            row["details"] for row in entry["checks"] if (row["variant"], row["status"]) == (variant, "right")
        )
        assert details["kernels"][0]["registers"] > 0 and details["compile_seconds"] > 0


def test_a_process_can_look_a_flag_up_then_fork_and_use_cuda(checked):
    project, _ = checked
    program = """
        import os, torch, kernelgate
        assert kernelgate.enabled("cluster.size_16") and kernelgate.enabled("triton.tma", torch.device("cuda:0"))
        if os.fork() == 0:
            print(torch.ones(3, device="cuda").sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert project.python(program).stdout == "3.0\n"


def test_a_made_up_flex_option_is_not_supported():
    assert flex.option("GO_FASTER").status == "emulated"
