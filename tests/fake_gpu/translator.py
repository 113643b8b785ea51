"""Turns the disassembly of a code object into the plain form that machine/program.cpp runs.

It folds an instruction's many spellings into one, and prices it. Whatever it does not know is an error.
"""

import re
import struct
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from fake_gpu import code_object

# These affect only timing, or guard against hazards that a model of one instruction at a time does not have.
_WITHOUT_EFFECT = re.compile(
    r"s_(waitcnt\w*|delay_alu|clause|nop|code_end|set_inst_prefetch_distance)\b|v_nop|buffer_gl[01]_inv"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)"
)
_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|mul_lo_u32|mul_hi_u32|mad_u64)")
_SPECIAL_REGISTERS = {"vcc_lo": 106, "vcc_hi": 107, "exec_lo": 126}
_SPARE_REGISTER = "v256"
# Bits for less, equal, greater and unordered. An n in front gives the opposite.
_RELATIONS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "lg": 5, "ne": 5, "ge": 6, "o": 7, "u": 8}
_FIELDS = ("offset", "relations", "row_xmask", "op_sel", "op_sel_hi", "neg_lo", "neg_hi")
# The only form of DPP that is modelled.
_WHOLE_DPP = {"row_mask": 15, "bank_mask": 15, "bound_ctrl": 1}


@dataclass
class Instruction:
    opcode: str
    operands: list[str]
    cycles: int
    fields: dict[str, int] = field(default_factory=dict)
    nbytes: int = 0  # with those before it that have no effect

    def __str__(self):
        if unknown := self.fields.keys() - _FIELDS:
            raise ValueError(f"{self.opcode} has modifiers that are not modelled: {unknown}")
        numbers = (
            self.cycles,
            self.nbytes,
            *(self.fields.get(name, 0) for name in _FIELDS),
            len(self.operands),
        )
        return " ".join((self.opcode, *map(str, numbers), *map(_operand, self.operands)))


def translate(path: Path, folder: Path):
    """Writes one file for each kernel."""
    kernels = code_object.metadata(path)
    descriptors = code_object.descriptors(path, kernels)
    for name, lines in code_object.disassembly(path).items():
        program = [_header(kernels[name], descriptors[name]), *map(str, _instructions(lines))]
        (folder / name).write_text("\n".join(program) + "\n")


def cycles(opcode):
    """What an instruction keeps a SIMD's vector unit for. Scalar ones issue beside another wave's."""
    if opcode.startswith("s_"):
        return 0
    if opcode.startswith("v_wmma"):
        return 32
    if _QUARTER_RATE.match(opcode):
        return 4
    return 2 if re.match(r"v_\w+_[biu]64", opcode) else 1


def _header(kernel, descriptor):
    shared_bytes, scratch_bytes, argument_bytes = struct.unpack_from("<3I", descriptor)
    first, second, properties = struct.unpack_from("<2IH", descriptor, 48)
    # Expected: rounding to nearest with denormals, one thread id, wave32, and only the arguments' address.
    if scratch_bytes or first >> 12 & 255 != 0xF0 or second & 0x1C01 or properties != 0x408:
        raise ValueError(f"{kernel['.name']} needs a set-up that is not modelled")
    registers, has_ids = 8 * ((first & 63) + 1), (second >> bit & 1 for bit in (7, 8, 9))
    threads = kernel[".max_flat_workgroup_size"]
    return " ".join(map(str, (threads, argument_bytes, shared_bytes, registers, second >> 1 & 31, *has_ids)))


def _instructions(lines):
    program, index_at, branches = [], {}, []
    for address, text in lines:
        index_at[address] = len(program)
        if _WITHOUT_EFFECT.match(text):
            continue
        if re.match(r"ds_(load|store)_2addr(_stride64)?_b(32|64)", text):
            program += (_two_loads if "load" in text else _two_stores)(_parse(text))
            continue
        parts = [_parse(part) for part in text.split(" :: ")]
        first = parts[0]
        if re.match("s_c?branch", first.opcode):
            branches.append((first, address + 4 + 4 * _signed_16(first.operands.pop())))
        elif first.opcode == "s_getpc_b64":
            first.fields["offset"] = address + 4
        program += _in_sequence(*parts) if len(parts) == 2 else parts
    for branch, target in branches:
        branch.fields["offset"] = index_at[target]
    for address, following in pairwise(index_at):
        if index_at[address] < len(program):
            program[index_at[address]].nbytes += following - address
    return program


def _in_sequence(first, second):
    """The halves of a dual instruction take one cycle together, and both read before either writes."""
    second.cycles, target = 0, first.operands[0]
    if target not in second.operands[1:]:
        return [first, second]
    first.operands[0] = _SPARE_REGISTER
    return [first, second, Instruction("v_mov_b32", [target, _SPARE_REGISTER], 0)]


def _two_loads(both):
    """The first may overwrite the address, so that is copied."""
    targets, address = both.operands
    program = [Instruction("v_mov_b32", [_SPARE_REGISTER, address], 0)]
    first, bits = int(re.findall(r"\d+", targets)[0]), both.opcode[-2:]
    for i in range(2):
        target = f"v{first + i}" if bits == "32" else f"v[{first + 2 * i}:{first + 2 * i + 1}]"
        program.append(Instruction(f"ds_load_b{bits}", [target, _SPARE_REGISTER], 1, _offset(both, i)))
    return program


def _two_stores(both):
    address, *values = both.operands
    return [
        Instruction(f"ds_store_b{both.opcode[-2:]}", [address, value], 1, _offset(both, i))
        for i, value in enumerate(values)
    ]


def _offset(both, i):
    """It counts values, or 64 of them."""
    size = int(both.opcode[-2:]) // 8 * (64 if "stride64" in both.opcode else 1)
    return {"offset": size * both.fields.get(f"offset{i}", 0)}


def _parse(text):
    modifier = r" ([a-z_]+\d?):(\S+)"
    fields = {name: _modifier(value) for name, value in re.findall(modifier, text)}
    opcode, _, rest = re.sub(modifier, "", text).partition(" ")
    operands = rest.split(", ") if rest else []
    if opcode == "v_dual_cndmask_b32":
        operands.append("vcc_lo")
    if opcode.endswith("_dpp") and {name: fields.pop(name, 0) for name in _WHOLE_DPP} != _WHOLE_DPP:
        raise ValueError(f"this form of DPP is not modelled: {text}")
    opcode = re.sub(r"_e32|_e64|_dpp|(?<=v)_dual", "", opcode)
    opcode = re.sub(r"^s_load_b\d+", "s_load", opcode).replace("flat_", "global_")
    instruction = Instruction(opcode, operands, cycles(opcode), fields)
    _spell_out(instruction)
    return instruction


def _spell_out(instruction):
    """Gives short forms their implied operands."""
    opcode, operands, fields = instruction.opcode, instruction.operands, instruction.fields
    if re.fullmatch(r"s_(mov|add|mul|cmp)k(_\w+)?_i32", opcode):
        operands[1] = str(_signed_16(operands[1]))
    if opcode in ("s_addk_i32", "s_mulk_i32"):
        operands.insert(1, operands[0])
    if opcode.endswith("_fmac_f32"):
        operands.append(operands[0])
    if opcode.startswith("v_cmpx"):
        operands.insert(0, "exec_lo")
    if opcode == "s_load" and operands[2].startswith("-"):
        fields["offset"], operands[2] = int(operands[2], 0), "0"
    if opcode.startswith("v_pk_"):
        fields.setdefault("op_sel_hi", 7)
    elif re.fullmatch(r"v_(?!fma_mix)\w+16\w*", opcode) and "permlane" not in opcode:
        fields.pop("op_sel", None)  # it repeats what .l and .h say
    opcode = re.sub(r"_fma(c|mk|ak)_", "_fma_", opcode.replace("s_movk_i32", "s_mov_b32"))
    opcode = re.sub(r"(?<=_add|_mul|_cmp)[kx]_", "_", opcode)
    if comparison := re.fullmatch(r"(._cmp)_(?!class)(\w+)_(\w+)", opcode):
        name = comparison[2]
        fields["relations"] = _RELATIONS[name] if name in _RELATIONS else 15 - _RELATIONS[name[1:]]
        opcode = f"{comparison[1]}_{comparison[3]}"
    instruction.opcode = opcode


def _modifier(value):
    if value.startswith("["):
        return sum(int(bit) << i for i, bit in enumerate(value[1:-1].split(",")))
    return int(value, 0)


def _signed_16(text):
    return (int(text, 0) + 0x8000) % 0x10000 - 0x8000


def _operand(text):
    """Kind, index, registers, high half, negated, absolute, value, and the value as F16."""
    if register := re.fullmatch(
        r"(-?)(\|?)(?:([vs])\[?(\d+)(?::(\d+)\])?|(\w+_lo|vcc_hi))(\.[lh])?\|?", text
    ):
        negate, absolute, kind, first, last, special, half = register.groups()
        index = _SPECIAL_REGISTERS[special] if special else int(first)
        flags = " ".join(str(int(flag)) for flag in (half == ".h", bool(negate), bool(absolute)))
        return f"{kind or 's'} {index} {int(last or index) - index + 1} {flags} 0 0"
    text = re.sub(r"lit\((.*)\)", r"\1", text)
    if text in ("null", "off"):
        return "c 0 0 0 0 0 0 0"
    if "." in text:
        value, half = struct.unpack("<IH", struct.pack("<fe", float(text), float(text)))
    else:
        value, half = int(text, 0) % 2**64, int(text, 0) % 2**32
    return f"c 0 0 0 0 0 {value} {half}"
