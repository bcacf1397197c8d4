"""Whether `probe --arch` agrees with a table of known compiles, on the real wheels. Exits with 1 if any cell differs.

python benchmarks/compiles.py [--table ../shared/data/compile.tsv] [--toolchain triton]

Each release is built as a candidate in the state folder: about 5 GB in all.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

TABLE = Path(__file__).parents[2] / "shared" / "data" / "compile.tsv"
PACKAGES = {"triton": "triton", "nvrtc": "nvidia-cuda-nvrtc"}

# For each of the table's snippets: the features that answer for it, and the instruction that makes each native.
FEATURES = {
    "cluster_dims_8": {"cluster.size_8": ""},
    "cluster_dims_16": {"cluster.size_16": ""},
    "cluster_dims_32": {"cluster.size_32": ""},
    "cluster_dims_1024": {"cluster.size_1024": ""},
    "cp_async_bulk_tensor": {"tma.swizzle_128b": "cp.async.bulk.tensor"},
    "wgmma": {"mma.wgmma": "wgmma"},
    "tcgen05_alloc": {"mma.tcgen05": "tcgen05"},
    "cvt_e2m1x2": {"dtype.fp4": "e2m1x2"},
    "cvt_e3m2x2": {"dtype.fp6": "e3m2x2"},
    "cuda_fp4_h_cvt": {"dtype.fp4": "e2m1x2"},
    "cuda_fp6_h_cvt": {"dtype.fp6": "e3m2x2"},
    "cg_grid_sync": {"groups.grid_sync": ""},
    "tma_matmul": {"triton.tma": "cp.async.bulk.tensor", "triton.tcgen05": "tcgen05"},
    "ws_matmul": {"triton.warp_specialize": "setmaxnreg"},
    "dot_scaled_e2m1": {"triton.dot_scaled_fp4": "block_scale"},
    "dot_scaled_e3m2": {"triton.dot_scaled_fp6": ""},
    "make_block_ptr": {"triton.block_pointers": ""},
}


def expectations(table: Path) -> dict[str, list[tuple[str, str, set[str]]]]:
    """By release. Rows for PTX alone are left out, since probes always build machine code."""
    found = defaultdict(list)
    with table.open(newline="") as stream:
        for row in csv.DictReader(stream, delimiter="\t"):
            if row["arch"].startswith("compute_"):
                continue
            arch = row["arch"]
            if arch.startswith("cc"):
                arch = f"sm_{arch[2:]}" + "a" * (int(arch[2:]) >= 90)
            for feature, instruction in FEATURES.get(row["snippet"], {}).items():
                native = "compiles" if instruction in row["instruction_seen"] else "emulated"
                statuses = {"ok": {native}, "crash": {"crashed"}, "error": {"unsupported", "absent"}}[row["result"]]
                if row["snippet"].startswith("cvt_") and row["result"] == "error":
                    statuses.add("emulated")  # by CUDA's header, which has rows of its own
                found[f"{PACKAGES[row['toolchain']]}=={row['version']}"].append((feature, arch, statuses))
    return found


def probe(release: str, cells: list[tuple[str, str, set[str]]]) -> list[dict]:
    features, archs = (sorted({cell[index] for cell in cells}) for index in (0, 1))
    command = [sys.executable, "-m", "kernelgate", "probe", *features, "--arch", ",".join(archs), "--with", release]
    return json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def disagreements(rows: list[dict], cells: list[tuple[str, str, set[str]]]) -> list[str]:
    found = {(row["feature"], row["arch"]): row["status"] for row in rows}
    return [
        f"{feature} on {arch} is {found[feature, arch]}, not {' or '.join(statuses)}"
        for feature, arch, statuses in cells
        if found[feature, arch] not in statuses
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--toolchain", choices=PACKAGES)
    args = parser.parse_args()
    total = wrong = 0
    for release, cells in expectations(args.table).items():
        if not args.toolchain or args.toolchain in release:
            differing = disagreements(probe(release, cells), cells)
            print(f"{release}: {len(cells) - len(differing)} of {len(cells)}", *differing, sep="\n  ", flush=True)
            total, wrong = total + len(cells), wrong + len(differing)
    print(f"{total - wrong} of {total} agree")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
