"""Admission: a pure function of a model's header, a reading of the machine and the settings."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from haloq.worker.errors import AdmissionError
from haloq.worker.files.layouts.base import Layout
from haloq.worker.memory.admission.host_pool import with_host_pool
from haloq.worker.memory.admission.limits import available_for, card_ceiling, ceilings, remedy_for
from haloq.worker.memory.admission.plan import LIMIT_NAMES, Plan
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.memory.experts.arena import STAGING_SLOTS
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.needs import Needs
from haloq.worker.settings import (
    LARGEST_DEFAULT_CONTEXT,
    LIVE_TOKENS,
    NESTED_STEP_ROWS,
    EngineSettings,
    answers_room_bytes,
)
from haloq.worker.units import format_size

# The defaults come from tests/benchmarks/simulation.py.
_CPU_SEQUENCES = 64
_GPU_SEQUENCES = 128
_CPU_SWEEP_TOKENS = 2048  # when nothing is read, larger sweeps only spill the CPU's caches
_CARD_SWEEP_TOKENS = 8192  # two of its tiles
_SWEEP_PAIRS_PER_EXPERT = 512  # computing so many hides the expert's read
_LONG_SEQUENCES = 64  # more gain little, since their prompts take nearly all the time
_LONG_TOKENS = 68 * 1024  # a 64K document and its answer
_SHORT_TOKENS = 4096

_LEAST_CONTEXT = 256
_LEAST_SWEEP_TOKENS = 64
_SCRATCH_SHARE = 6  # of what is left once everything required has its place

# From measurements of the engine's process: a fixed part, and a part for each token of the vocabulary.
_INTERPRETER_BYTES = 40 * 2**20, 256  # with its libraries and the model's header
_TOKENIZER_BYTES = 36 * 2**20, 768  # with the grammars' tables, while it encodes a long prompt
_LEAST_GROWTH_BYTES = 16 * 2**20  # of a process that is larger already
_HELD_TOKEN_BYTES = 12  # the ids of a job, its sequence and a saved prefix
_SEGMENT_IN_CARD_PAGES = 128  # the driver rounds each segment of the expert cache up to 2 MiB
_CARD_CONTEXT_BYTES = 512 * 2**20  # an allowance for the driver's context, the threads' stacks and graphs


@dataclass(frozen=True)
class _Sizes:
    sweep_tokens: int
    sequences: int
    context: int


def plan(
    layout: Layout, needs: Needs, reading: Reading, settings: EngineSettings, backend_workspace_bytes: int
) -> Plan:
    """Raises AdmissionError if what is required, or what the settings ask for, does not fit."""
    planner = _Planner(layout, needs, reading, settings, backend_workspace_bytes)
    planned = _first_pool(planner, settings)
    if reading.discrete:
        sizes = _Sizes(planned.sweep_tokens, planned.max_sequences, planned.context)
        items = planner.host_items | {"host_scratch": planner.host_scratch_bytes(sizes)}
        return with_host_pool(planned, planner.geometry, reading, items, settings.host_expert_cache_bytes)
    if settings.host_expert_cache_bytes is not None:
        raise AdmissionError("--host-expert-cache is for a discrete GPU. Here, use --expert-cache.")
    return planned


def nested_step_sizes(settings: EngineSettings, sweep_tokens: int, sequences: int) -> tuple[int, int] | None:
    """The rows and sequences of a step of live calls inside a sweep."""
    live = min(settings.live_sequences, sequences)
    return (max(min(NESTED_STEP_ROWS, sweep_tokens), live), live) if live else None


def _first_pool(planner: "_Planner", settings: EngineSettings) -> Plan:
    automatic = planner.plan(None)
    if settings.expert_cache_bytes is None or not planner.layout.experts:
        return automatic
    asked, geometry = settings.expert_cache_bytes, planner.geometry
    if asked < geometry.least_bytes:
        least = format_size(geometry.least_bytes, round_up=True)
        raise AdmissionError(f"--expert-cache {format_size(asked)} is too small: this model needs {least}.")
    cache_bytes = geometry.bytes_of(geometry.slots_within(asked))
    if cache_bytes > automatic.expert_cache_bytes or asked > automatic.available_bytes:
        largest = format_size(automatic.expert_cache_bytes, round_up=automatic.resident)
        for_more = f"For more, lower --context, --max-sequences or --sweep-tokens, or {automatic.remedy}."
        raise AdmissionError(
            f"--expert-cache {format_size(asked)} does not fit in the "
            f"{format_size(automatic.available_bytes)} that {LIMIT_NAMES[automatic.limited_by]} has "
            f"available. The largest that fits is {largest}. "
            + ("That holds every expert." if automatic.resident else for_more)
        )
    return planner.plan(cache_bytes)


class _Planner:
    def __init__(
        self, layout: Layout, needs: Needs, reading: Reading, settings: EngineSettings, workspace_bytes: int
    ) -> None:
        self.layout, self.needs, self.settings, self.on_gpu = layout, needs, settings, reading.on_gpu
        self.geometry = Geometry(layout)
        host_only = {
            "other_processes": settings.other_processes_bytes,
            "engine_process": _process_bytes(layout, reading, settings),
        }
        staging_bytes = STAGING_SLOTS * max(self.geometry.slot_bytes, default=0) if self.on_gpu else 0
        fixed = {
            "dense_weights": needs.dense_bytes,
            "vision": needs.vision_bytes,
            "workspace": workspace_bytes + staging_bytes,
        }
        self.discrete = reading.discrete
        if reading.discrete:
            # The runtime and the images need room on both sides.
            self.host_items = host_only | {"host_workspace": fixed["workspace"] + needs.vision_bytes}
            rounding_bytes = (
                min(reading.gpu_bytes or 0, self.geometry.resident_bytes) // _SEGMENT_IN_CARD_PAGES
            )
            self.items = fixed = fixed | {"workspace": workspace_bytes + _CARD_CONTEXT_BYTES + rounding_bytes}
            self.ceilings = [card_ceiling(reading.gpu_bytes or 0)]
        else:
            self.ceilings = ceilings(reading, sum(host_only.values()))
            self.items = host_only | fixed
        self.room = self.ceilings[0].room_bytes - sum(fixed.values())  # for scratch, state and cache

    def plan(self, fixed_cache_bytes: int | None) -> Plan:
        geometry, state, lowest = self.geometry, self.needs.state, self.ceilings[0]
        least_cache = geometry.least_bytes if fixed_cache_bytes is None else fixed_cache_bytes
        most_cache = geometry.resident_bytes if fixed_cache_bytes is None else fixed_cache_bytes
        sizes = self._choose_sizes(least_cache, most_cache)
        pool = self.room - self._scratch_bytes(sizes)
        wanted_pages = sum(count * state.pages(tokens) for count, tokens in _typical_load(sizes))
        wanted_pages += state.pages(min(sizes.context, LIVE_TOKENS)) if self.settings.live_sequences else 0
        allowed_pages = _state_allowance(pool, least_cache, most_cache) // state.page_bytes
        state_pages = max(state.pages(sizes.context), min(wanted_pages, allowed_pages))
        pool -= state_pages * state.page_bytes
        slots = geometry.slots_within(min(pool, most_cache))
        cache_bytes = geometry.bytes_of(slots)
        optional_pages = (
            min((pool - cache_bytes) // state.page_bytes, wanted_pages) if pool > most_cache else 0
        )
        resident = slots == geometry.resident_slots
        return Plan(
            context=sizes.context,
            max_sequences=sizes.sequences,
            sweep_tokens=sizes.sweep_tokens,
            state_pages=state_pages,
            optional_state_pages=optional_pages,
            page_bytes=state.page_bytes,
            expert_cache_bytes=cache_bytes,
            least_expert_cache_bytes=geometry.least_bytes,
            most_expert_cache_bytes=min(most_cache, cache_bytes + state_pages * state.page_bytes),
            expert_slots=sum(slots),
            experts=sum(geometry.resident_slots),
            resident=resident,
            available_bytes=lowest.available_bytes,
            headroom_bytes=lowest.headroom_bytes,
            limited_by=lowest.name,
            items=self.items
            | {
                "scratch": self._scratch_bytes(sizes),
                "state": state_pages * state.page_bytes,
                "expert_cache": cache_bytes,
                "saved_prefixes": optional_pages * state.page_bytes,
            },
            remedy=None if resident or fixed_cache_bytes else remedy_for(self.ceilings),
        )

    def _choose_sizes(self, least_cache: int, most_cache: int) -> _Sizes:
        settings, longest = self.settings, self.layout.context_length
        if settings.context and settings.context > longest:
            raise AdmissionError(f"--context {settings.context} is above the model's limit of {longest}.")
        least = _Sizes(
            settings.sweep_tokens or _LEAST_SWEEP_TOKENS,
            settings.max_sequences or 1,
            settings.context or min(_LEAST_CONTEXT, longest),
        )
        spare = self.room - least_cache - self._scratch_bytes(least) - self._state_bytes(least.context)
        if spare < 0:
            raise self._too_little(least, -spare)

        sequences = settings.max_sequences or (_GPU_SEQUENCES if self.on_gpu else _CPU_SEQUENCES)
        running_tokens = max(sequences * (settings.context or longest), _LEAST_SWEEP_TOKENS)
        sweep_tokens = settings.sweep_tokens or min(self._best_sweep_tokens(most_cache), running_tokens)
        sizes = _Sizes(sweep_tokens, sequences, least.context)
        allowed_bytes = self._scratch_bytes(least) + spare // _SCRATCH_SHARE
        if least_cache > self.geometry.least_bytes:
            # A fixed cache is at most the automatic one, so it leaves room for that plan's sweeps.
            automatic = self._choose_sizes(self.geometry.least_bytes, self.geometry.resident_bytes)
            allowed_bytes = max(allowed_bytes, self._scratch_bytes(replace(automatic, context=least.context)))
        while self._scratch_bytes(sizes) > allowed_bytes:
            halved = (
                replace(sizes, sweep_tokens=max(sizes.sweep_tokens // 2, least.sweep_tokens)),
                replace(sizes, sequences=max(sizes.sequences // 2, least.sequences)),
            )
            sizes = min((smaller for smaller in halved if smaller != sizes), key=self._scratch_bytes)
        if settings.context:
            return sizes

        def is_too_long(context: int) -> bool:
            pool = self.room - self._scratch_bytes(replace(sizes, context=context))
            return self._state_bytes(context) > _state_allowance(pool, least_cache, most_cache)

        longest = min(longest, LARGEST_DEFAULT_CONTEXT)
        contexts = [*range(least.context, longest, _LEAST_CONTEXT), longest]
        return replace(sizes, context=contexts[max(bisect_right(contexts, False, key=is_too_long) - 1, 0)])

    def _best_sweep_tokens(self, most_cache: int) -> int:
        layout = self.layout
        streams = min(most_cache, self.room) < self.geometry.resident_bytes
        least = _CARD_SWEEP_TOKENS if self.discrete else _CPU_SWEEP_TOKENS
        if not layout.experts or not (streams or self.on_gpu):
            return least
        tokens = _SWEEP_PAIRS_PER_EXPERT * layout.expert_count // layout.experts_used
        return max(1 << (tokens - 1).bit_length(), least)

    def _scratch_bytes(self, sizes: _Sizes) -> int:
        rows = max(sizes.sweep_tokens, sizes.sequences)
        on_device = self.needs.device_scratch_bytes(rows, sizes.sequences, sizes.context)
        if live := nested_step_sizes(self.settings, sizes.sweep_tokens, sizes.sequences):
            on_device += self.needs.device_scratch_bytes(*live, sizes.context)
        return on_device if self.discrete else on_device + self.host_scratch_bytes(sizes)

    def host_scratch_bytes(self, sizes: _Sizes) -> int:
        id_bytes = _HELD_TOKEN_BYTES * sum(count * tokens for count, tokens in _typical_load(sizes))
        id_bytes += answers_room_bytes(sizes.sequences, sizes.context) * self.settings.uses_tokenizer
        live = nested_step_sizes(self.settings, sizes.sweep_tokens, sizes.sequences)
        live_bytes = self.needs.host_scratch_bytes(live[0]) if live else 0
        return self.needs.host_scratch_bytes(max(sizes.sweep_tokens, sizes.sequences)) + id_bytes + live_bytes

    def _state_bytes(self, context: int) -> int:
        return self.needs.state.pages(context) * self.needs.state.page_bytes

    def _too_little(self, least: _Sizes, lacking_bytes: int) -> AdmissionError:
        lowest, settings = self.ceilings[0], self.settings
        chosen = {
            "--context": settings.context,
            "--max-sequences": settings.max_sequences,
            "--sweep-tokens": settings.sweep_tokens,
        }
        remedies = [f"lower {name}" for name, value in chosen.items() if value]
        remedies += [remedy_for(self.ceilings)]
        needed = format_size(available_for(lowest, lacking_bytes), round_up=True)
        return AdmissionError(
            f"With a context of {least.context} tokens, this model needs "
            f"{needed} of memory, but {LIMIT_NAMES[lowest.name]} has "
            f"{format_size(max(lowest.available_bytes, 0))} available. "
            f"Use a smaller model, or {', or '.join(remedies)}."
        )


def _typical_load(sizes: _Sizes) -> list[tuple[int, int]]:
    """How many sequences, of how many tokens, the state should hold together."""
    long = min(sizes.sequences, _LONG_SEQUENCES)
    return [
        (long, min(sizes.context, _LONG_TOKENS)),
        (sizes.sequences - long, min(sizes.context, _SHORT_TOKENS)),
    ]


def _process_bytes(layout: Layout, reading: Reading, settings: EngineSettings) -> int:
    interpreter, tokenizer = (
        fixed + each * layout.vocabulary for fixed, each in (_INTERPRETER_BYTES, _TOKENIZER_BYTES)
    )
    return max(interpreter, reading.own_bytes + _LEAST_GROWTH_BYTES) + tokenizer * settings.uses_tokenizer


def _state_allowance(pool_bytes: int, least_cache_bytes: int, most_cache_bytes: int) -> int:
    """What state may take beyond the required: all that the experts leave, or else up to half."""
    shared = min(pool_bytes, most_cache_bytes) // 2
    return min(max(pool_bytes - most_cache_bytes, shared), pool_bytes - least_cache_bytes)
