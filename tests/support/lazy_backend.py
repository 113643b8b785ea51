"""A back end for the expert cache's tests that, like a GPU, does queued work as late as it may."""

import ctypes
import weakref

from haloq.native import CpuBackend


def bytes_at(address, nbytes):
    return ctypes.string_at(int(address), nbytes)


class LazyTensor:
    """A tensor whose host address can be hidden, and whose allocation can be watched."""

    def __init__(self, tensor, staged, whole=None):
        self.tensor, self.staged, self.whole = tensor, staged, whole

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    @property
    def host_address(self):
        return 0 if self.staged else self.tensor.host_address

    def view(self, *arguments):
        return LazyTensor(self.tensor.view(*arguments), self.staged, self.whole or self)


class LazyBackend:
    def __init__(self, staged=False):
        self._cpu = CpuBackend(1)
        self._staged = staged
        self._work = []
        self._finished = 0
        self._arenas = weakref.WeakSet()
        self.peak_bytes = 0

    @property
    def allocated_bytes(self):
        return sum(arena.nbytes for arena in self._arenas)

    def allocate_arena(self, nbytes):
        arena = LazyTensor(self._cpu.allocate_arena(nbytes), self._staged)
        self._arenas.add(arena)
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return arena

    def queue(self, work):
        self._work.append(work)

    def upload(self, to, array):
        address, data = to.address, array.tobytes()
        assert len(data) == to.nbytes
        self.queue(lambda: ctypes.memmove(address, data, len(data)))

    def fence(self):
        return self._finished + len(self._work)

    def reached(self, fence):
        return fence <= self._finished

    def wait(self, fence):
        while self._finished < fence:
            self._finished += 1
            self._work.pop(0)()


class LazyCard(LazyBackend):
    """A discrete GPU. Its transfers run as late as they may, or with `eager` as early."""

    def __init__(self, eager):
        super().__init__(staged=True)
        self._eager = eager
        self.bus = LazyBackend()
        self.allocate, self.allocate_pinned = self.allocate_arena, self.bus.allocate_arena
        self.transferred = self.bus.reached
        self.host_waits = 0

    def transfer(self, spans, to_gpu, after_fence):
        def copy(spans=spans.tolist()):  # noqa: B008
            self.wait(after_fence)
            for span in spans:
                ctypes.memmove(*span)

        self.bus.queue(copy)
        if self._eager:
            self.bus.wait(self.bus.fence())
        return self.bus.fence()

    def wait_for_transfer(self, ticket):
        self.host_waits += not self.transferred(ticket)
        self.bus.wait(ticket)

    def order_after_transfer(self, ticket):
        self.queue(lambda: self.bus.wait(ticket))
