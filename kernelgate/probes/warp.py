"""Instructions that act across the lanes of a warp."""

import functools
import operator
from collections.abc import Callable, Iterable

from kernelgate.probes import support
from kernelgate.probes.cuda_code import Program
from kernelgate.probes.registry import Outcome, compiles, probe

_WARPS, _LANES = 8, 32

_SHUFFLE = Program("warp.cu", "shuffle", "shfl.sync")
_VOTE = Program("warp.cu", "vote", "vote.sync")
_MATCH = Program("warp.cu", "match", "match.any.sync", "match.all.sync")
_REDUX = Program("warp.cu", "redux", "redux.sync")


@probe("warp.shuffle")
def shuffle() -> Outcome:
    def expected(warp: list[int], lane: int) -> list[int]:
        up, down = (other if 0 <= other < _LANES else lane for other in (lane - 3, lane + 3))
        return [warp[other] for other in (warp[lane] % _LANES, lane ^ 5, up, down)]

    return _run(_SHUFFLE, expected, "lanes read each other's registers by index, butterfly, up and down")


@probe("warp.vote")
def vote() -> Outcome:
    def expected(warp: list[int], lane: int) -> list[int]:
        odd = [value % 2 == 1 for value in warp]
        return [_mask(odd), any(odd), all(odd), len(set(odd)) == 1]

    return _run(_VOTE, expected, "ballot, any, all and uni were right for mixed and unanimous warps")


@probe("warp.match")
def match() -> Outcome:
    def expected(warp: list[int], lane: int) -> list[int]:
        same = [value % 4 == warp[lane] % 4 for value in warp]
        return [_mask(same)] * 2 + [_mask(same) if all(same) else 0] * 2

    return _run(_MATCH, expected, "lanes found the others with the same 32-bit and 64-bit key")


@probe("warp.redux")
def redux() -> Outcome:
    def expected(warp: list[int], lane: int) -> list[int]:
        return [sum(warp), min(warp), max(warp), functools.reduce(operator.xor, warp)]

    return _run(_REDUX, expected, "a warp's sum, minimum, maximum and xor each took one instruction")


@compiles("warp.shuffle", "nvrtc")
def shuffle_compiles(arch: str) -> Outcome:
    return _SHUFFLE.assemble(arch)


@compiles("warp.vote", "nvrtc")
def vote_compiles(arch: str) -> Outcome:
    return _VOTE.assemble(arch)


@compiles("warp.match", "nvrtc")
def match_compiles(arch: str) -> Outcome:
    return _MATCH.assemble(arch)


@compiles("warp.redux", "nvrtc")
def redux_compiles(arch: str) -> Outcome:
    return _REDUX.assemble(arch)


def _run(program: Program, expected: Callable[[list[int], int], list[int]], what: str) -> Outcome:
    torch = support.torch_on_gpu()
    kernel, ptx = program.load()
    given = torch.randint(2**24, (_WARPS, _LANES), dtype=torch.int32, device="cuda")
    given[0], given[1] = 6, 7  # random warps are never unanimous
    answers = torch.full((_WARPS, _LANES, 4), -2, dtype=torch.int32, device="cuda")
    kernel.launch(_WARPS, _LANES, given, answers)
    unsigned = (answers.long() % 2**32).tolist()
    right = unsigned == [[expected(warp, lane) for lane in range(_LANES)] for warp in given.tolist()]
    return program.judge(ptx, right, what)


def _mask(lanes: Iterable[bool]) -> int:
    return sum(chosen << lane for lane, chosen in enumerate(lanes))
