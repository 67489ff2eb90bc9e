"""The scheduler cuts and merges requests into batches, and runs a job between them."""

from concurrent.futures import Future

import numpy as np
import pytest

from rgat_bench import InputError
from rgat_bench.engine.requests import Job, Request, Stream
from rgat_bench.engine.scheduler import Scheduler


class Recording:
    """Answers each id with itself, and lists each batch's ids by call."""

    concurrency, takes_any_thread, takes_additions = 1, True, False

    def __init__(self, keeps_calls_apart=True):
        self.keeps_calls_apart, self.seen = keeps_calls_apart, []

    def answer_batch(self, batch):
        cuts = [] if batch.calls is None else 1 + np.flatnonzero(np.diff(batch.calls))
        self.seen.append([ids.tolist() for ids in np.split(batch.ids, cuts)])
        return batch.ids


def request_for(backend, ids, **more):
    request = Request(np.array(ids), tags=[-each for each in ids], **more)
    request.backend, request.batch_size = backend, 3
    return request


def drain(*waiting, scheduler=None):
    scheduler = scheduler or Scheduler("test")
    for pending in waiting:
        scheduler.submit(pending)
    (done := Future()).set_result(None)
    scheduler.serve(done)


def test_one_streams_requests_are_merged_in_order_and_anothers_are_kept_apart():
    backend, batches = Recording(), []
    one, other = Stream(batches.append), Stream(batches.append)
    issued = (one, [1]), (one, [2, 3, 4, 5]), (other, [6]), (one, [7])
    drain(*(request_for(backend, ids, stream=stream) for stream, ids in issued))
    found = [(batch.number, batch.ids.tolist()) for batch in batches]
    assert found == [(0, [1, 2, 3]), (1, [4, 5]), (0, [6]), (2, [7])]
    assert all((-batch.ids).tolist() == batch.tags for batch in batches)


def test_the_ids_of_a_stream_that_has_failed_and_of_a_caller_that_has_gone_are_dropped():
    backend, failed = Recording(), Stream(print)
    failed.end(ValueError())
    (gone := request_for(backend, [3])).cancel()
    drain(request_for(backend, [1], stream=failed), gone, request_for(backend, [2]))
    assert backend.seen == [[[2]]]


@pytest.mark.parametrize(
    ("merges", "expected"),
    [
        (True, [[[1, 2, 3]], [[8], [9]], [[10, 11]], [[4, 5, 6]], [[7]]]),
        (False, [[[1, 2, 3]], [[8]], [[9]], [[10, 11]], [[4, 5, 6]], [[7]]]),
    ],
)
def test_calls_are_merged_whole_and_a_large_one_gives_way_after_each_batch(merges, expected):
    backend, lists = Recording(merges), ([*range(1, 8)], [8], [9], [10, 11])
    drain(*(requests := [request_for(backend, ids) for ids in lists]))
    assert backend.seen == expected
    assert tuple(request.result().tolist() for request in requests) == lists


def test_two_types_share_no_batch():
    one, other = Recording(), Recording()
    drain(request_for(one, [1]), request_for(other, [2]), request_for(other, [3]))
    assert (one.seen, other.seen) == ([[[1]]], [[[2], [3]]])


def test_a_job_waits_for_a_request_that_has_begun_while_small_ones_go_on():
    backend = Recording()
    job = Job(lambda: backend.seen.append("job"))
    drain(request_for(backend, [1, 2, 3, 4, 5, 6]), job, request_for(backend, [9]))
    assert backend.seen == [[[1, 2, 3]], [[9]], [[4, 5, 6]], "job"]


def test_a_job_that_was_cancelled_in_time_never_runs():
    job = Job(pytest.fail)
    assert job.cancel()
    drain(job)
    assert job.result() is None


def test_closing_refuses_what_waits_and_what_comes_later():
    scheduler, backend = Scheduler("test"), Recording()
    scheduler.submit(early := request_for(backend, [1]))
    scheduler.close()
    late = request_for(backend, [2])
    assert not scheduler.run_if_idle([late])
    scheduler.submit(late)
    for request in (early, late):
        with pytest.raises(InputError, match="closed"):
            request.result()
