"""Runs independent slices of a tensor on separate threads. torch only parallelizes within large operators."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from threading import Lock, Thread
from typing import Any

import torch
from torch import Tensor

from .dispatch import can_use_onednn

_SLICE_ELEMENTS = 2**19
# A pool only starts as many workers as are busy at once.
_MAX_WORKERS = 256

_thread_count_lock = Lock()


def map_frames(layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Apply a frame-wise `layer` to (batch, frames, ...) in cache-sized slices."""
    if torch.is_grad_enabled() or not can_use_onednn(hidden) or hidden.numel() <= 2 * _SLICE_ELEMENTS:
        return layer(hidden)
    count = min(math.ceil(hidden.numel() / _SLICE_ELEMENTS), hidden.shape[1])
    first = layer(hidden[:, :1])
    output = first.new_empty(*hidden.shape[:2], *first.shape[2:])
    buffers, slices = split_evenly(output, count, 1), split_evenly(hidden, count, 1)
    parallel_map(lambda buffer, frames: buffer.copy_(layer(frames)), buffers, slices)
    return output


def split_evenly(tensor: Tensor, count: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Like `tensor_split`, whose backward pass allocates a full-size tensor for each slice."""
    size, remainder = divmod(tensor.shape[dim], count)
    return tensor.split([size + 1] * remainder + [size] * (count - remainder), dim)


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Like `torch.cat`, but a single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def get_available_threads() -> int:
    """Return torch's thread count, or 1 in training, where the backward pass depends on the order of the operators."""
    return 1 if torch.is_grad_enabled() else torch.get_num_threads()


def parallel_map[Result](function: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Like `map`, for CPU work. The calls divide the caller's threads among themselves, and may be nested."""
    jobs = list(zip(*arguments, strict=True))
    num_workers = min(get_available_threads(), len(jobs))
    if num_workers < 2:
        return [function(*job) for job in jobs]
    results: list[Future[Result]] = [Future() for _ in jobs]
    queue, is_inference = deque(zip(jobs, results, strict=True)), torch.is_inference_mode_enabled()

    def run_jobs() -> None:
        with torch.inference_mode(is_inference), torch.no_grad(), suppress(IndexError):
            while True:
                job, result = queue.popleft()
                try:
                    result.set_result(function(*job))
                except BaseException as error:
                    queue.clear()
                    result.set_exception(error)

    try:
        # A pool rejects jobs once the main thread has exited. The caller then runs the remaining ones.
        with suppress(RuntimeError):
            wait([_get_pool(torch.get_num_threads() // num_workers).submit(run_jobs) for _ in range(num_workers)])
        run_jobs()
        return [result.result() for result in results]
    finally:
        # After Ctrl-C, no further job starts.
        queue.clear()


@cache
def _get_pool(threads_per_worker: int) -> ThreadPoolExecutor:
    """A job only waits for a pool with fewer threads per worker, so nested calls cannot deadlock."""
    return ThreadPoolExecutor(_MAX_WORKERS, "hf_tse", _set_local_thread_count, (threads_per_worker,))


def _set_local_thread_count(count: int) -> None:
    """torch also sets the default for threads that start later, so a helper thread restores that default."""
    with _thread_count_lock:
        restore = Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
        torch.set_num_threads(count)
        restore.start()
        restore.join()


def _reset_pools() -> None:
    global _thread_count_lock
    _thread_count_lock = Lock()
    _get_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pools)
