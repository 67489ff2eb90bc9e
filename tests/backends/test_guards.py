"""Under RGAT_BENCH_CHECKED, compiled code that writes beyond a buffer fails its batch."""

import numpy as np
import pytest

from rgat_bench import Predictor
from rgat_bench.backends.fused.cpu import program
from rgat_bench.backends.fused.cpu.guards import MemoryFaultError
from rgat_bench.backends.fused.cpu.pointers import records
from rgat_bench.backends.fused.cpu.records import Rows, RowShape
from rgat_bench.host.compiled import code_in
from tests.users import plain_graph, sage

pytestmark = pytest.mark.usefixtures("checked_kernels")


def answer(width=12):
    mine = {"dataset": plain_graph(width=width), "model": sage(width)}
    with Predictor(**mine, device="cpu", threads=1) as predictor:
        return predictor.predict([3])


def test_rows_that_are_shorter_than_the_kernel_writes_are_caught(monkeypatch):
    def one_value_short(layout, shape_of=program._shape_of):
        shape = shape_of(layout)
        return shape._replace(row_bytes=shape.row_bytes - 4 * (layout.row_format == "fp32"))

    answer(width=64)
    monkeypatch.setattr(program, "_shape_of", one_value_short)
    with pytest.raises(MemoryFaultError, match="of a batch's memory"):
        answer(width=64)


def test_scratch_memory_that_is_one_row_short_is_caught(monkeypatch):
    def one_row_short(self, degree, limits=program.Program.limits):
        found = limits(self, degree)
        return found._replace(tile_rows=found.tile_rows - 1)

    monkeypatch.setattr(program.Program, "limits", one_row_short)
    with pytest.raises(MemoryFaultError, match="scratch memory"):
        answer()


def test_a_count_in_place_of_an_address_or_a_flag_is_caught():
    with pytest.raises(MemoryFaultError, match=r"Rows\.address is 12, not an address"):
        records(Rows, [Rows(address=12, width=np.zeros(3).ctypes.data, row_bytes=48)])
    with pytest.raises(MemoryFaultError, match="has_scales is 48, not a flag"):
        records(RowShape, [RowShape(width=12, row_bytes=1, has_scales=48)])


def test_the_caches_key_follows_the_code_and_not_its_comments(tmp_path):
    def key(text):
        (file := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(text)
        return code_in(file)

    plain = key("N = 1\ndef f(x):\n    return x + N\n")
    assert plain == key(
        '"""A."""\n\nN = 1  # b\n"""C."""\ndef f(x):\n    """D."""\n    return (x + N)'
    )
    assert plain != key("N = 2\ndef f(x):\n    return x + N\n")
    assert plain != key("N = 1\ndef f(x):\n    return x - N\n")
