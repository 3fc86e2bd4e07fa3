"""The threads that move and update training state while the device computes."""

import queue
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from outsize.backend.device.base import Accelerator, Fence
from outsize.backend.device.host import compute_alone
from outsize.train.offload.regions import IOBuffers, IOTask


class IOWorkers:
    """A pool of threads, which starts tasks in order and lends each a set of `IOBuffers`."""

    def __init__(self, num_workers: int, gpu: Accelerator | None, piece_bytes: int) -> None:
        self._gpu = gpu
        self._free_buffers = queue.SimpleQueue[IOBuffers]()
        for _ in range(num_workers):
            self._free_buffers.put(IOBuffers(gpu, piece_bytes))
        self._executor = ThreadPoolExecutor(
            num_workers, thread_name_prefix="outsize-train", initializer=compute_alone
        )

    def fence(self) -> Fence | None:
        """Mark the end of the arithmetic that is queued on the GPU, if there is one."""
        return self._gpu.fence() if self._gpu else None

    def submit(
        self, tasks: Iterable[IOTask], after: Sequence[Future[Any]] = (), fence: Fence | None = None
    ) -> list[Future[Any]]:
        """Queue tasks that start once those in `after` are done and the GPU has passed `fence`."""
        return [self._executor.submit(self._run, task, after, fence) for task in tasks]

    def _run(self, task: IOTask, after: Sequence[Future[Any]], fence: Fence | None) -> Any:
        # These were submitted earlier, so other workers have them and this cannot deadlock.
        for future in after:
            future.result()
        buffers = self._free_buffers.get()
        try:
            with buffers.side_stream():
                if fence:
                    fence.synchronize()
                return task(buffers)
        finally:
            self._free_buffers.put(buffers)

    def run_all(self, tasks: Iterable[IOTask]) -> None:
        """Run tasks after the arithmetic that is queued so far, and wait for all of them."""
        wait_for_all(self.submit(tasks, fence=self.fence()))

    def close(self) -> None:
        """Drop the tasks that have not started, and wait for the rest."""
        self._executor.shutdown(cancel_futures=True)


def wait_for_all(futures: Sequence[Future[Any]]) -> None:
    """Wait until every future has ended, and then raise the first failure, if there is one."""
    wait(futures)
    for future in futures:
        future.result()
