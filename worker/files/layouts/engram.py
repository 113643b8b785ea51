"""V4.1's Engram: the hash constants, and where each layer's table lies on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from haloq.worker.files.layouts.keys import Keys

# ds4 keeps a row as the checkpoint does: 256 E4M3 codes, then one E8M0 scale for each 32.
PACKED_ENCODING = "e4m3_e8m0_32_row264"
PACKED_ROW_VALUES = 256
PACKED_ROW_BYTES = 264
SHARED_TABLE = "per_layer_token_embd"


@dataclass(frozen=True)
class EngramTable:
    """Column j of a token reads row `first_rows[j] + hash % primes[j]` of `layout.tensors[self.rows]`."""

    rows: str
    primes: tuple[int, ...]
    first_rows: tuple[int, ...]
    multipliers: tuple[int, ...]
    gate_factors: tuple[str, ...]  # the gate's weights are the elementwise product of these tensors


@dataclass(frozen=True, kw_only=True)
class Engram:
    # True: a table of packed rows (type I8) for each layer. False: one table of an ordinary weight type.
    packed: bool
    ngram_length: int
    hash_heads: int
    row_values: int
    pad_id: int  # already folded
    token_map: tuple[int, ...] = field(repr=False)  # token id -> folded id
    tables: Mapping[int, EngramTable]  # by layer

    @property
    def columns(self) -> int:
        return (self.ngram_length - 1) * self.hash_heads

    def row_counts(self) -> dict[str, int]:
        """How many rows the hashes can reach in each table's tensor."""
        counts: dict[str, int] = {}
        for table in self.tables.values():
            ends = map(sum, zip(table.first_rows, table.primes, strict=True))
            counts[table.rows] = max(counts.get(table.rows, 0), *ends)
        return counts

    def faults(self, vocabulary: int) -> Iterator[str]:
        if len(self.token_map) != vocabulary:
            yield f"engram.token_map has {len(self.token_map)} entries for {vocabulary} tokens"
        largest_id = max(self.pad_id, *self.token_map, 0)
        for layer, table in self.tables.items():
            if min(table.primes) < 1:
                yield f"a prime of the Engram table of layer {layer} is 0"
            if max(table.multipliers) * max(largest_id, 1) >= 2**63:
                yield f"the Engram multipliers of layer {layer} overflow 63 bits"


def build_engram(
    *,
    packed: bool,
    layers: tuple[int, ...],
    primes: tuple[int, ...],
    multipliers: tuple[int, ...],
    token_map: tuple[int, ...],
    pad_id: int,
    row_values: int = PACKED_ROW_VALUES,
) -> Engram:
    """`primes` and `multipliers` hold those of each layer in turn."""
    columns, ngram_length = len(primes) // len(layers), len(multipliers) // len(layers)
    tables = {}
    for index, layer in enumerate(layers):
        own_primes = primes[index * columns : (index + 1) * columns]
        first_row = 0 if packed else sum(primes[: index * columns])
        factors = ("engram_q_norm", "engram_k_norm") if packed else ("engram_gate",)
        tables[layer] = EngramTable(
            rows=f"blk.{layer}.engram_embd" if packed else SHARED_TABLE,
            primes=own_primes,
            first_rows=tuple(accumulate(own_primes[:-1], initial=first_row)),
            multipliers=multipliers[index * ngram_length : (index + 1) * ngram_length],
            gate_factors=tuple(f"blk.{layer}.{name}" for name in factors),
        )
    return Engram(
        packed=packed,
        ngram_length=ngram_length,
        hash_heads=columns // (ngram_length - 1),
        row_values=row_values,
        pad_id=pad_id,
        token_map=token_map,
        tables=tables,
    )


# The keys of the layers, the primes and the multipliers, for packed tables and for a shared one.
_LIST_KEYS = {
    True: ("engram.layer_ids", "engram.primes", "engram.multipliers"),
    False: ("ple.layers", "ple.head_vocab_sizes", "ple.layer_multipliers"),
}


def read_engram(keys: Keys, packed: bool, layer_count: int) -> Engram | None:
    layers_key, primes_key, multipliers_key = _LIST_KEYS[packed]
    if layers_key not in keys or not (layers := keys.integers(layers_key)):
        return None
    if list(layers) != sorted(set(layers)) or layers[-1] >= layer_count:
        raise keys.gguf.error(f"{keys.whole(layers_key)} must list ascending layers below {layer_count}")
    primes, multipliers = keys.integers(primes_key), keys.integers(multipliers_key)
    ngram_length, uneven = divmod(len(multipliers), len(layers))
    if uneven or ngram_length < 2 or not primes or len(primes) % (len(layers) * (ngram_length - 1)):
        raise keys.gguf.error(
            f"{len(multipliers)} values in {keys.whole(multipliers_key)} and {len(primes)} in "
            f"{keys.whole(primes_key)} do not fit {len(layers)} Engram layers"
        )
    token_map = keys.integers("engram.token_map")
    if packed:
        pad_id = keys.size("engram.pad_id", least=0)
    else:
        pad_id = token_map[keys.size("engram.pad_token_id", least=0, most=len(token_map) - 1)]
    engram = build_engram(
        packed=packed,
        layers=layers,
        primes=primes,
        multipliers=multipliers,
        token_map=token_map,
        pad_id=pad_id,
        row_values=PACKED_ROW_VALUES if packed else keys.size("embedding_length_per_layer_input"),
    )
    for key, value in _derived_keys(engram).items():
        keys.require(key, value)
    return engram


def engram_keys(engram: Engram) -> dict[str, Any]:
    """The keys from which `read_engram` reads `engram`."""
    layers_key, primes_key, multipliers_key = _LIST_KEYS[engram.packed]
    keys = _derived_keys(engram) | {
        layers_key: list(engram.tables),
        primes_key: [prime for table in engram.tables.values() for prime in table.primes],
        multipliers_key: [value for table in engram.tables.values() for value in table.multipliers],
        "engram.token_map": list(engram.token_map),
    }
    if engram.packed:
        return keys | {
            "engram.pad_id": engram.pad_id,
            "engram.compressed_vocab_size": max(engram.token_map) + 1,
        }
    return keys | {
        "engram.pad_token_id": engram.token_map.index(engram.pad_id),
        "embedding_length_per_layer_input": engram.row_values,
    }


def _derived_keys(engram: Engram) -> dict[str, Any]:
    if engram.packed:
        return {"engram.encoding": PACKED_ENCODING, "engram.rows": list(engram.row_counts().values())}
    return {
        "ple.ngram_size": engram.ngram_length,
        "ple.heads_per_ngram": engram.hash_heads,
        "ple.head_offsets": [row for table in engram.tables.values() for row in table.first_rows],
    }
