"""Sequence state, in equal pages from one pool. Sequences with a common prefix share its pages."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from haloq.native import Backend, Tensor, Type
from haloq.worker.memory.needs import StateShape

_SEGMENT_BYTES = 32 * 2**20
_GRAIN_BYTES = 2 * 2**20  # a GPU's driver rounds an allocation up to this


@dataclass(eq=False)
class State:
    """What a model remembers of the first `length` tokens of a sequence."""

    fixed: list[int]  # rewritten with every token, such as attention windows
    pages: list[int] = field(default_factory=list)  # only ever appended to
    length: int = 0


class PageStorage(Protocol):
    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None: ...

    def keep_only(self, pages: Sequence[int]) -> None:
        """Memory that holds none of these may go back to the system."""


class PageMemory:
    """The pages' bytes, in segments that are allocated when first used."""

    def __init__(
        self, backend: Backend, page_bytes: int, most_pages: int, on_resize: Callable[[int], None]
    ) -> None:
        """`on_resize` hears the new size before memory is taken, and after it is given back."""
        self._on_resize = on_resize
        self._backend = backend
        self._page_bytes = page_bytes
        self._most_pages = most_pages
        most = max(1, min(_SEGMENT_BYTES // page_bytes, most_pages // 32))
        self._segment_pages = min(
            range(most, most // 2, -1), key=lambda n: -n * page_bytes % _GRAIN_BYTES / n
        )
        self._segments: dict[int, Tensor] = {}
        self._addresses: dict[int, int] = {}
        self.nbytes = 0

    def tensor(self, page: int) -> Tensor:
        number, index = divmod(page, self._segment_pages)
        if number not in self._segments:
            pages = min(self._segment_pages, self._most_pages - number * self._segment_pages)
            self.nbytes += pages * self._page_bytes
            self._on_resize(self.nbytes)
            block = self._backend.allocate(pages * self._page_bytes)
            self._segments[number] = block.view(Type.U8, pages, self._page_bytes)
        return self._segments[number].slice(index, index + 1)

    def addresses(self, pages: Sequence[int]) -> list[int]:
        known = self._addresses
        return [known.get(page) or known.setdefault(page, self.tensor(page).address) for page in pages]

    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        self._backend.copy([(self.tensor(a), self.tensor(b)) for a, b in zip(targets, sources, strict=True)])

    def keep_only(self, pages: Sequence[int]) -> None:
        for number in self._segments.keys() - {page // self._segment_pages for page in pages}:
            self.nbytes -= self._segments.pop(number).nbytes
            self._addresses.clear()
        self._on_resize(self.nbytes)


class PagePool:
    """Who holds which page. It never refuses: the scheduler sees to it that what it asks for fits."""

    def __init__(self, shape: StateShape, storage: PageStorage) -> None:
        self.shape = shape
        self._storage = storage
        self._holders: dict[int, int] = {}
        self._free: list[int] = []  # a heap: using the lowest first lets the last segments empty

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def rewinds(self) -> bool:
        """Whether a state also serves as the state of any shorter prefix."""
        return self.shape.fixed_pages == 0

    def new(self) -> State:
        return State([self._take() for _ in range(self.shape.fixed_pages)])

    def grow(self, state: State, tokens: int) -> None:
        while len(state.pages) * self.shape.page_tokens < tokens:
            state.pages.append(self._take())

    def snapshot(self, state: State, length: int) -> State:
        """A state to fork from later, but not to continue: its last page may be another's to fill."""
        return self._share(state, length, -(-length // self.shape.page_tokens))

    def fork(self, state: State, length: int) -> State:
        """A state that goes on by itself. It shares the full pages and copies the rest."""
        full = length // self.shape.page_tokens
        forked = self._share(state, length, full)
        self.grow(forked, length)
        self._storage.copy(forked.pages[full:], state.pages[full : len(forked.pages)])
        return forked

    def drop(self, state: State) -> None:
        for page in state.fixed + state.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                heapq.heappush(self._free, page)
        state.fixed, state.pages, state.length = [], [], 0

    def trim(self) -> None:
        self._storage.keep_only(list(self._holders))

    def _share(self, state: State, length: int, pages: int) -> State:
        if length > state.length or (length < state.length and not self.rewinds):
            raise ValueError(f"a state of {state.length} tokens cannot stand for {length}")
        shared = self.new()
        self._storage.copy(shared.fixed, state.fixed)
        shared.pages, shared.length = state.pages[:pages], length
        for page in shared.pages:
            self._holders[page] += 1
        return shared

    def _take(self) -> int:
        page = heapq.heappop(self._free) if self._free else len(self._holders)
        self._holders[page] = 1
        return page
