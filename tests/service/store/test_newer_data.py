"""What a newer release wrote is left as it is.

test_store has its database, test_recorded_loop its record file, and test_pruning a real check on its flags file.
"""

import pytest
from databases import _postgres  # noqa: F401 (a fixture)
from serving import stored
from staged import OP, STACK, Stack

from kernelgate.flags import file, paths
from kernelgate.service.core.errors import Unfinished
from kernelgate.service.pipeline import pins
from kernelgate.service.store import delivery, export
from kernelgate.service.store.flags import Mirror

NEWER = b'{"format": 2, "in a form": "that nobody knows yet"}'
REFUSAL = r"from a newer kernelgate \(format 2\), and was left untouched"


def test_a_pin_is_refused_but_a_damaged_file_is_mended(home, tmp_path):
    path = paths.flags_file(home, STACK)
    with Stack.opened(tmp_path) as stack:
        stack.check()
        right = path.read_bytes()
        path.write_bytes(NEWER)
        with pytest.raises(Unfinished, match=REFUSAL):
            pins.Action(stack.run, STACK, OP, None, "ops", "it is steadier").pin("slow")
        assert path.read_bytes() == NEWER and not stack.flags.pins()
        for damaged in (b"", b"[2]", b"{}", b'{"format": "2"}', b'{"format": 0}', b"\xff", b"[" * 100_000):
            path.write_bytes(damaged)
            stack.flags.publish(home)
            assert path.read_bytes() == right


def test_a_replica_follows_the_other_stacks(postgres, tmp_path):
    paths.write_atomically(path := paths.flags_file(tmp_path / "other", STACK), NEWER)
    with Stack.opened(tmp_path) as stack:
        Stack(stack.run, "s2").check()
        stack.check()
        Mirror(tmp_path / "other").refresh(stack.db)
    assert path.read_bytes() == NEWER and file.read(path.with_stem("s2"))["s2"]["flags"]["tma"]


def test_a_pulled_file_and_the_reasons_stay_and_a_check_says_what_lookups_get(home, tmp_path):
    files = paths.pulled_file(home), paths.reasons_file(home, STACK)
    for path in files:
        paths.write_atomically(path, NEWER)
    with Stack.opened(tmp_path) as stack:
        stack.check()
        export.keep_reasons(stack.db, home, STACK)
        with pytest.raises(Unfinished, match=REFUSAL):
            delivery.save(files[0], export.document(stack.db))
    assert [path.read_bytes() for path in files] == [NEWER] * 2
    assert "get baselines" in (warning := export.shadow(home, STACK)) and "format 2" in warning


def test_a_run_stops_writing_once_a_newer_release_has_migrated_the_database(home, tmp_path):
    def state():
        return [stored(home, f"SELECT * FROM {table}") for table in ("probes", "flags", "flips")]

    with Stack.opened(tmp_path) as stack:
        stack.check()
        before = state()
        with pytest.raises(Unfinished, match="newer kernelgate"), stack.run.recorded("check"):
            stored(home, "UPDATE alembic_version SET version_num = '9999'")
            stack.run.progress.say("too late")
            stack.check(tma="wrong")
    assert state() == before and not stored(home, "SELECT * FROM logs WHERE text = 'too late'")
