"""Puts an engine together: admission first, then the back end, the weights and the scheduler."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace

import psutil

from haloq.native import Backend, CpuBackend
from haloq.worker.devices import opening
from haloq.worker.devices.choice import BackendChoice, choose_backend
from haloq.worker.devices.lock import hold_gpu
from haloq.worker.engine.admission import Admission
from haloq.worker.engine.checkpoint_files import CheckpointFiles
from haloq.worker.engine.checkpoints import Checkpoints
from haloq.worker.engine.engine import Engine, NestedSteps
from haloq.worker.engine.fingerprint import file_versions, fingerprint_of, weight_files
from haloq.worker.engine.footprint import Footprint
from haloq.worker.engine.scheduler import Scheduler
from haloq.worker.errors import BackendError
from haloq.worker.files.copies import match_copies
from haloq.worker.files.folders import cache_folder
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.held import HeldFiles
from haloq.worker.files.layouts.vision import open_vision, read_vision, warn_of_other_revision
from haloq.worker.files.parts import model_paths
from haloq.worker.layers.batch import tile_rows_for
from haloq.worker.layers.model import Resources
from haloq.worker.layers.scratch import Scratch
from haloq.worker.layers.vision.inputs import ImageInputs
from haloq.worker.memory.admission.plan import Plan
from haloq.worker.memory.admission.planner import nested_step_sizes, plan
from haloq.worker.memory.admission.reading import Reading, read_memory
from haloq.worker.memory.admission.watch import MemoryWatch, TwoPoolWatch, offer_to_oom_killer
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.memory.dense import load_dense
from haloq.worker.memory.experts.cache import ExpertCache
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.pages import PagePool
from haloq.worker.memory.progress import LoadProgress
from haloq.worker.models.families import FAMILIES, caveat_of, load_encoder, needs_of, read_layout
from haloq.worker.settings import LIVE_TOKENS, EngineSettings

log = logging.getLogger(__name__)


def open_engine(
    settings: EngineSettings,
    on_progress: Callable[[], None] | None = None,
    packed_state: bool | None = None,
    counters: Counters | None = None,
    held: HeldFiles | None = None,
    on_fingerprint: Callable[[str], None] = lambda _: None,
) -> Engine:
    """State is packed unless the arithmetic is exact. `packed_state` lets a test set the two apart.

    `counters` become the engine's, so that `on_progress` can see how far the loading has come.
    `held` is for a caller that reads the model's files too. `on_fingerprint` is called before the load.
    """
    packed_state = not settings.exact if packed_state is None else packed_state
    held = held or hold_model(settings)
    gguf = open_gguf(settings.model)
    layout, vision_file = read_layout(gguf), open_vision(gguf, settings.vision)
    vision = read_vision(vision_file, layout) if vision_file else None
    if vision_file:
        warn_of_other_revision(vision_file, gguf)
    if caveat := caveat_of(gguf):
        log.warning("%s: %s.", gguf.path, caveat)
    digest, choice = gguf.digest(), choose_backend(settings)
    on_fingerprint(fingerprint := fingerprint_of(digest, vision_file, choice.arithmetic, settings.exact))
    copies = match_copies(gguf, settings.model_copies)
    log.info("Computing on the %s back end: %s.", choice.name, choice.reason)
    tile_rows = tile_rows_for(bool(choice.gpu), discrete=bool(choice.gpu and choice.gpu.discrete))
    needs = needs_of(layout, not packed_state, vision, tile_rows)
    offer_to_oom_killer()
    if choice.gpu:
        hold_gpu(choice.gpu)  # first, or another engine's memory would pass for a lack of it
    reading = read_memory(choice.gpu).capped(settings.memory_bytes, settings.gpu_memory_bytes)
    planned = plan(layout, needs, reading, settings, workspace_bytes(reading, settings))
    watch = TwoPoolWatch(planned) if planned.host else MemoryWatch(planned, choice.gpu)
    counters = counters or Counters()
    counters.ledger_bytes = planned.ledger
    budget_bytes, host_bytes = watch.cache_bytes(0), planned.host_expert_cache_bytes
    expert_bytes = min(budget_bytes + host_bytes, Geometry(layout).resident_bytes)
    progress = LoadProgress(counters, needs.dense_bytes + expert_bytes, on_progress)

    backend = _open_backend(choice, settings)
    weights = load_dense(backend, {**layout.dense, "output": layout.tensors["output"]}, progress)
    images = ImageInputs(load_encoder(vision, backend, on_progress), counters) if vision else None
    cache = None
    if layout.experts:
        usage_file = cache_folder() / "usage" / digest
        cache = ExpertCache(backend, layout, budget_bytes, counters, usage_file, progress, host_bytes, copies)
    counters.loaded_share = 1.0
    footprint = Footprint(planned, watch, backend, cache)
    rows = max(planned.sweep_tokens, planned.max_sequences)
    scratch = Scratch(backend, needs.device_scratch_bytes(rows, planned.max_sequences, planned.context))
    resources = Resources(
        backend, weights, scratch, footprint.pages, cache, counters, packed_state, images, tile_rows
    )
    model = FAMILIES[layout.architecture].model(layout, resources)
    nested_steps = None
    if sizes := nested_step_sizes(settings, planned.sweep_tokens, planned.max_sequences):
        own = replace(
            resources, scratch=Scratch(backend, needs.device_scratch_bytes(*sizes, planned.context))
        )
        nested_steps = NestedSteps(type(model)(layout, own), *sizes)

    checkpoints = None
    if settings.checkpoint_folder:
        origin = f"{fingerprint} {file_versions(settings)}"
        files = CheckpointFiles(settings.checkpoint_folder, settings.checkpoint_bytes, origin)
        checkpoints = Checkpoints(files, backend, footprint.pages, needs.state, settings.checkpoint_seconds)
    pool = PagePool(needs.state, footprint.pages)
    live_tokens = min(LIVE_TOKENS, planned.context) if nested_steps else 0
    footprint.admission = Admission(
        pool, planned.max_sequences, model.pruning_reach, counters, checkpoints, live_tokens
    )
    scheduler = Scheduler(footprint.admission, planned.sweep_tokens, sweep_cost_in_steps(planned))
    info = EngineInfo(
        fingerprint, choice.name, choice.reason, planned.context, planned.max_sequences, planned.sweep_tokens
    )
    held.require_in_place()
    return Engine(model, scheduler, footprint, checkpoints, info, counters, on_progress, nested_steps, held)


def hold_model(settings: EngineSettings) -> HeldFiles:
    copies = [piece for copy in settings.model_copies for piece in model_paths(copy)]
    return HeldFiles([*weight_files(settings), *copies])


def preview_plan(settings: EngineSettings, memory_bytes: int | None, gpu_bytes: int | None) -> Plan:
    """From the header alone, for this machine or for one with so much available."""
    gguf = open_gguf(settings.model, header_only=True)
    layout, vision_file = read_layout(gguf), open_vision(gguf, settings.vision, header_only=True)
    reading = _imagined_reading(settings, memory_bytes, gpu_bytes)
    vision = read_vision(vision_file, layout) if vision_file else None
    needs = needs_of(layout, settings.exact, vision, tile_rows_for(reading.on_gpu, reading.discrete))
    return plan(layout, needs, reading, settings, workspace_bytes(reading, settings))


def _imagined_reading(settings: EngineSettings, memory_bytes: int | None, gpu_bytes: int | None) -> Reading:
    """What is not given is this machine's. Without such a GPU here, `cuda` with its own memory is a card."""
    if memory_bytes is None and gpu_bytes is None:
        return read_memory(choose_backend(settings).gpu)
    reading = read_memory() if memory_bytes is None else Reading(memory_bytes)
    if settings.backend == "cpu":
        return reading
    try:
        gpu = choose_backend(settings).gpu
    except BackendError:
        discrete = settings.backend == "cuda" and gpu_bytes is not None
        return replace(reading, gpu_bytes=gpu_bytes, on_gpu=True, discrete=discrete)
    if gpu and gpu.discrete:
        gpu_bytes = read_memory(gpu).gpu_bytes if gpu_bytes is None else gpu_bytes
        return replace(reading, gpu_bytes=gpu_bytes, on_gpu=True, discrete=True)
    return replace(reading, gpu_bytes=gpu_bytes, on_gpu=gpu is not None or gpu_bytes is not None)


def workspace_bytes(reading: Reading, settings: EngineSettings) -> int:
    if reading.discrete:
        return opening.CARD_OVERHEAD_BYTES
    return opening.OVERHEAD_BYTES if reading.on_gpu else CpuBackend.workspace_bytes(_threads(settings))


def sweep_cost_in_steps(planned: Plan) -> float:
    """Even a small sweep reads most of the experts that are not in memory; a decode step reads few."""
    return 1.0 if planned.resident else 16.0


def _open_backend(choice: BackendChoice, settings: EngineSettings) -> Backend:
    if choice.gpu:
        return opening.open_gpu(choice, settings.exact)
    return CpuBackend(_threads(settings), settings.exact)


def _threads(settings: EngineSettings) -> int:
    """One for each physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0))
    return settings.threads or min(allowed, psutil.cpu_count(logical=False) or allowed)
