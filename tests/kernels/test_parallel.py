import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_tse.kernels import parallel, parallel_map

pytestmark = pytest.mark.usefixtures("inference_on_four_threads")


@pytest.fixture
def inference_on_four_threads(use_threads):
    use_threads(4)
    parallel._reset_pools()
    with torch.no_grad():
        yield


def run_with_barrier(count):
    """Return each job's thread count. Times out unless all jobs run concurrently."""
    barrier = threading.Barrier(count, timeout=30)
    return parallel_map(lambda _: (barrier.wait(), torch.get_num_threads())[1], range(count))


def test_jobs_divide_threads_and_preserve_global_count():
    assert run_with_barrier(4) == [1] * 4
    assert run_with_barrier(2) == [2] * 2
    assert parallel_map(run_with_barrier, [2, 2]) == [[1, 1]] * 2
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4


def test_results_keep_order_and_grad_mode():
    assert parallel_map(pow, range(50), [2] * 50) == [value**2 for value in range(50)]
    assert parallel_map(lambda _: torch.is_grad_enabled() or torch.is_inference_mode_enabled(), "ab") == [False] * 2
    with torch.inference_mode():
        assert parallel_map(lambda _: torch.is_inference_mode_enabled(), "ab") == [True] * 2
    with torch.enable_grad():
        assert parallel_map(lambda _: threading.current_thread(), "ab") == [threading.current_thread()] * 2


def test_job_exception_propagates():
    with pytest.raises(IndexError):
        parallel_map("abc".__getitem__, range(20))
    assert run_with_barrier(4) == [1] * 4


def test_jobs_run_in_caller_after_pool_shutdown():
    parallel._get_pool(1).shutdown()
    assert parallel_map(abs, range(-4, 0)) == [4, 3, 2, 1]
    parallel._reset_pools()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_process_creates_new_pools():
    run_with_barrier(4)
    child = multiprocessing.get_context("fork").Process(target=run_with_barrier, args=[4], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
