"""Translates the PTX that clang makes of our kernels into C, for ptx_machine.c.

Every register is a word of `r`. A thread returns at an instruction that others take part in, and
resumes after it. An instruction that is not known here is an error.
"""

import itertools
import math
import re
from typing import NamedTuple

_ARITHMETIC = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "mad": "{0} * {1} + {2}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "neg": "-{0}",
    "div": "{1} ? {0} / {1} : 0", "rem": "{1} ? {0} % {1} : 0", "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}", "cvta": "{0}", "mov": "{0}",
    "popc": "count_ones({0})", "clz": "8 * sizeof({0}) - bit_length({0})",
}  # fmt: skip
_FLOATING = _ARITHMETIC | {
    "div": "{0} / {1}", "rcp": "1 / {0}", "fma": "fma({0}, {1}, {2})", "abs": "fabs({0})",
    "min": "fmin({0}, {1})", "max": "fmax({0}, {1})", "sqrt": "sqrt({0})", "ex2": "exp2({0})",
    "lg2": "log2({0})", "rsqrt": "1 / sqrt({0})", "tanh": "tanh({0})",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_IGNORED = ("fence", "membar", "setmaxnreg", "wgmma", "cp.async.bulk")
_SPECIAL = {
    "%tid.x": "(t->id % t->sizes[0])", "%tid.y": "(t->id / t->sizes[0])", "%tid.z": "0",
    "%ctaid.x": "(t->group->id % t->sizes[3])", "%ctaid.y": "(t->group->id / t->sizes[3])",
    "%ctaid.z": "0",
    **{f"%ntid.{axis}": f"t->sizes[{i}]" for i, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": f"t->sizes[{3 + i}]" for i, axis in enumerate("xyz")},
}  # fmt: skip
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_VARIABLE = re.compile(
    r"\.(shared|const|local)\s+\.align (\d+) \.(\w+)\s+([\w$]+)(?:\[(\d*)\])?(?: = \{(.*?)\})?;"
)


class Translation(NamedTuple):
    text: str
    words: int
    shared_bytes: int


def translate(ptx, entry):
    ptx = re.sub(r"//.*", "", ptx)
    parameters, body = re.search(
        rf"\.entry {entry}\((.*?)\)[^{{]*\{{(.*?)(?=\.visible \.entry|\.entry|\Z)", ptx, re.S
    ).groups()
    kernel = _Kernel(re.findall(r"(\w+_param_\d+)", parameters))
    for found in _VARIABLE.finditer(ptx[: ptx.index(".entry")] + body):
        if re.search(rf"{re.escape(found[4])}\b", _VARIABLE.sub("", body)):
            kernel.declare(*found.groups())
    for statement in _STATEMENT.findall(_VARIABLE.sub("", body)):
        kernel.add(statement.rstrip(";").strip())
    cases = "".join(f"case {i}: goto resume{i};\n" for i in range(1, kernel.stops + 1))
    text = (
        f'#include "ptx_machine.h"\n{"".join(kernel.constants)}'
        f"int kernel(Thread* t) {{\nu64 *r = t->r, x; u8* p;\nswitch (t->resume) {{\n{cases}}}\n"
        + "t->is_early = 1;\n" * ("griddepcontrol.wait" in body)
        + "\n".join(kernel.lines)
        + "\nreturn ENDED;\n}"
    )
    return Translation(text, kernel.words, kernel.shared_bytes)


def _bits(kind):
    return (
        1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)
    )


def _c_type(kind):
    return f"{'s' if kind[0] == 's' else 'u'}{max(8, _bits(kind))}"


class _Kernel:
    def __init__(self, parameters):
        self.symbols = {name: f"(u64)t->parameters[{i}]" for i, name in enumerate(parameters)}
        self.symbols |= _SPECIAL
        self.lines, self.constants, self.scopes = [], [], itertools.count()
        self.words = self.shared_bytes = self.stops = self.scope = 0

    def declare(self, space, alignment, kind, name, count, values):
        size = int(count or (count is None)) * _bits(kind) // 8
        if space == "shared":
            start = self.shared_bytes + -self.shared_bytes % int(alignment)
            self.symbols[name], self.shared_bytes = str(start), start + size
        elif space == "local":
            self.symbols[name] = f"((u64)(r + {self.words}) + 63 & ~63)"
            self.words += math.ceil(size / 8) + 8
        else:
            self.constants.append(
                f"{_c_type(kind)} c{len(self.symbols)}[] "
                f"__attribute__((aligned(16))) = {{{values}}};\n"
            )
            self.symbols[name] = f"(u64)c{len(self.symbols)}"

    def raw(self, operand):
        if operand.startswith("["):
            return f"({' + '.join(map(self.raw, operand.strip('[]').split('+')))})"
        if operand.startswith("0f"):
            return f"0x{operand[2:]}u"
        if re.match(r"-?\d", operand):
            return f"({operand.rstrip('U')}LL)"
        if operand not in self.symbols:
            self.symbols[operand] = f"r[{self.words}]"
            self.words += 1
        return self.symbols[operand]

    def value(self, operand, kind):
        if kind in ("f32", "f16", "bf16"):
            return f"{'as' if kind == 'f32' else 'from'}_{kind}({self.raw(operand)})"
        return f"(({_c_type(kind)}){self.raw(operand)})"

    def assign(self, operand, kind, value):
        encoder = {"f32": "f32_bits", "f16": "to_f16", "bf16": "to_bf16", "pred": "1 & "}
        return f"{self.raw(operand)} = {encoder.get(kind, f'({_c_type(kind)})')}({value});"

    def stop(self, state, *inputs):
        self.stops += 1
        given = "".join(f"t->in[{i}] = {value}; " for i, value in enumerate(inputs))
        return f"{given}t->resume = {self.stops}; return {state}; resume{self.stops}:;"

    def label(self, name):
        return name.replace("$", "") + ("" if "BB" in name else f"_{self.scope}")

    def add(self, statement):
        if statement == "{":
            self.scope = next(self.scopes)
        elif statement.endswith(":"):
            self.lines.append(f"{self.label(statement[:-1])}:;")
        elif statement and statement[0] not in "}.":
            negation, guard, opcode, rest = re.match(
                r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement, re.S
            ).groups()
            operands = [
                [each.strip() for each in text.strip("{}").split(",")] if text[0] == "{" else text
                for text in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
            ]
            name, *parts = opcode.split(".")
            text = getattr(self, f"_{name}", self._compute)([name, *parts], *operands)
            if text is None and not opcode.startswith(_IGNORED):
                raise NotImplementedError(statement)
            self.lines.append(
                f"if ({negation}{self.raw(guard)}) {{ {text} }}" if guard else text or ""
            )

    def _compute(self, parts, out=None, *ins):
        name, kind = parts[0], parts[-1]
        if name == "mov" and isinstance(out, list):
            width = _bits(kind) // len(out)
            parts = (self.assign(o, f"u{width}", f"x >> {i * width}") for i, o in enumerate(out))
            return f"x = {self.raw(ins[0])}; {' '.join(parts)}"
        if name == "mov" and isinstance(ins[0], list):
            width = _bits(kind) // len(ins[0])
            parts = (
                f"(u64){self.value(o, f'u{width}')} << {i * width}" for i, o in enumerate(ins[0])
            )
            return self.assign(out, "u64", " | ".join(parts))
        if name == "mov" and kind != "pred":
            kind = f"b{_bits(kind)}"
        if kind.endswith("x2"):
            halves = (
                [f"from_{kind[:-2]}({self.raw(o)} >> {s} & 0xffff)" for o in ins] for s in (0, 16)
            )
            low, high = (f"to_{kind[:-2]}({_FLOATING[name].format(*each)})" for each in halves)
            return self.assign(out, "u32", f"{low} | {high} << 16")
        if not (formula := (_FLOATING if kind[0] == "f" else _ARITHMETIC).get(name)):
            return None
        values = [self.value(operand, kind) for operand in ins]
        if "hi" in parts and _bits(kind) == 64:
            return self.assign(out, kind, f"high_{kind}({values[0]}, {values[1]})")
        if "wide" in parts or "hi" in parts:
            wide = f"{kind[0]}{2 * _bits(kind)}"
            product = f"({wide}){values[0]} * {values[1]}" + "".join(
                f" + {self.raw(o)}" for o in ins[2:]
            )
            return self.assign(out, wide, product + f" >> {_bits(kind)}" * ("hi" in parts))
        return self.assign(out, kind, formula.format(*values))

    def _shl(self, parts, out, a, count):
        kind, count = parts[-1], self.value(count, "u32")
        wide = f"({_c_type(kind)[0]}64){self.value(a, kind)}"
        return self.assign(
            out, kind, f"{wide} {'<<' if parts[0] == 'shl' else '>>'} ({count} > 63 ? 63 : {count})"
        )

    _shr = _shl

    def _shf(self, parts, out, low, high, count):
        both = f"((u64){self.value(high, 'u32')} << 32 | {self.value(low, 'u32')})"
        count = f"({self.raw(count)} & 31)"
        return self.assign(
            out, "u32", f"{both} << {count} >> 32" if parts[1] == "l" else f"{both} >> {count}"
        )

    def _bfe(self, parts, out, a, start, length):
        start, length, sign = self.raw(start), self.raw(length), parts[-1][0]
        return self.assign(
            out, parts[-1], f"({sign}64)({self.raw(a)} << 64 - {start} - {length}) >> 64 - {length}"
        )

    def _lop3(self, parts, out, *ins):
        return self.assign(out, "u32", f"{parts[0]}({', '.join(map(self.raw, ins))})")

    _prmt = _lop3

    def _selp(self, parts, out, a, b, condition):
        return self.assign(
            out, f"b{_bits(parts[-1])}", f"{self.raw(condition)} ? {self.raw(a)} : {self.raw(b)}"
        )

    def _setp(self, parts, out, *ins):
        test, (a, b) = parts[1], (self.value(operand, parts[-1]) for operand in ins)
        unordered = f"({a} != {a} || {b} != {b})" if parts[-1][0] == "f" else "0"
        if test in ("nan", "num"):
            return self.assign(out, "pred", "!" * (test == "num") + unordered)
        guard = f"{unordered} || " if test.endswith("u") else f"!{unordered} && "
        return self.assign(out, "pred", f"{guard}{a} {_COMPARISONS[test[:2]]} {b}")

    def _cvt(self, parts, out, *ins):
        to, source = parts[-2:]
        if parts[1] == "pack":
            limits = "-128, 127" if parts[3] == "s8" else "0, 255"
            high, low = (f"(u8)saturated({self.value(o, 's32')}, {limits})" for o in ins[:2])
            return self.assign(out, "u32", f"{self.raw(ins[2])} << 16 | {high} << 8 | {low}")
        if to == "tf32":
            return self.assign(out, "u32", f"{self.raw(ins[0])} + 0x1000 & ~0x1fff")
        if to.endswith("x2"):
            pair = [f"from_e4m3({self.raw(ins[0])} >> {s})" for s in (8, 0)]
            high, low = pair if source == "e4m3x2" else (self.value(o, "f32") for o in ins)
            return self.assign(out, "u32", f"to_{to[:-2]}({high}) << 16 | to_{to[:-2]}({low})")
        value = f"{_ROUNDINGS.get(parts[1], '')}({self.value(ins[0], source)})"
        if source[0] == "f" and to[0] in "su":
            low = -(2 ** (_bits(to) - 1)) * (to[0] == "s")
            value = f"saturated({value}, {low}.0, {low + 2 ** _bits(to) - 1}.0)"
        return self.assign(out, to, value)

    def _pointer(self, parts, address, size):
        if any(part.startswith("shared") for part in parts):
            return f"p = shared_at(t, {self.raw(address)}, {size});"
        is_own = not {"param", "local", "const"}.isdisjoint(parts)
        size = 1 if "param" in parts else size
        return f"p = global_at({'0' if is_own else 't'}, {self.raw(address)}, {size});"

    def _ld(self, parts, first, second):
        values, address = (first, second) if parts[0] == "ld" else (second, first)
        values, kind = values if isinstance(values, list) else [values], _c_type(parts[-1])
        lines = [self._pointer(parts, address, len(values) * _bits(kind) // 8)]
        for i, value in enumerate(values):
            sides = self.raw(value), f"(({kind}*)p)[{i}]"
            lines.append("{} = {};".format(*(sides if parts[0] == "ld" else sides[::-1])))
        is_polled = parts[0] == "ld" and "gpu" in parts
        return (self.stop("POLLING") if is_polled else "") + " ".join(lines)

    _st = _ld

    def _atom(self, parts, out, address, *ins):
        new = f"x + {self.raw(ins[0])}"
        if "cas" in parts:
            new = f"x == {self.value(ins[0], 'u32')} ? {self.raw(ins[1])} : x"
        pointer = self._pointer(parts, address, 4)
        return f"{pointer} x = *(u32*)p; *(u32*)p = {new}; {self.raw(out)} = x;"

    def _red(self, parts, address, bound):
        assert "inc" in parts
        new = f"x >= {self.value(bound, 'u32')} ? 0 : x + 1"
        return f"{self._pointer(parts, address, 4)} x = *(u32*)p; *(u32*)p = {new};"

    def _griddepcontrol(self, parts):
        return "t->is_early = 0;" if "wait" in parts else ""

    def _bra(self, parts, target):
        return f"goto {self.label(target)};"

    def _ret(self, parts):
        return "return ENDED;"

    def _bar(self, parts, number, count="0"):
        return self.stop(
            "SYNC_WARP" if "warp" in parts else "BARRIER", self.raw(number), self.raw(count)
        )

    def _shfl(self, parts, out, value, lane, limits, _):
        own = f" | t->id & {int(limits, 0) >> 8}"
        lane = self.raw(lane) + (" ^ t->id" if "bfly" in parts else own)
        return f"{self.stop('SHUFFLE', self.raw(value), lane)} {self.raw(out)} = t->out[0];"

    def _vote(self, parts, out, condition, _):
        return f"{self.stop('VOTE', self.raw(condition))} {self.raw(out)} = t->out[0];"

    def _results(self, outs):
        return "".join(f"{self.raw(out)} = t->out[{i}];" for i, out in enumerate(outs))

    def _ldmatrix(self, parts, outs, address):
        return self.stop("LOAD_MATRICES", self.raw(address), int("trans" in parts)) + self._results(
            outs
        )

    def _mma(self, parts, outs, a, b, *rest):
        m, n, k = map(int, re.search(r"m(\d+)n(\d+)k(\d+)", ".".join(parts)).groups())
        types, addends, transposes = parts[-3:-1], map(self.raw, rest[0]), 0
        if parts[0] == "wgmma":
            types, addends = (
                parts[-2:],
                (f"{self.raw(rest[0])} ? {self.raw(out)} : 0" for out in outs),
            )
            transposes = sum(int(flag) << 1 - i for i, flag in enumerate(rest[:2:-1]))
        fields = (
            min(m, 16),
            n,
            k,
            *map(str.upper, types),
            int(isinstance(a, str)),
            int(isinstance(b, str)),
            transposes,
        )
        a, b = ([self.raw(o) for o in (x if isinstance(x, list) else [x])] for x in (a, b))
        return (
            f"t->product = (Product){{{', '.join(map(str, fields))}}};"
            + "".join(f"t->out[{i}] = {addend};" for i, addend in enumerate(addends))
            + self.stop("MULTIPLY", *(a + ["0"] * 3)[:4], *b)
            + self._results(outs)
        )

    def _wgmma(self, parts, *operands):
        return self._mma(parts, *operands) if parts[1] == "mma_async" else None

    def _cp(self, parts, *operands):
        if "tensor" in parts:
            source = re.findall(r"[^,\s\[\]{}]+", operands[1])
            to, tensor, *rest = map(self.raw, (operands[0], *source, operands[2]))
            return f"copy_box(t, {to}, (Map*){tensor}, {', '.join(rest)});"
        if "bulk" in parts:
            return None
        values = [*map(self.raw, operands), 0, 0, 0, 0]
        return {
            "commit_group": "t->commits++;",
            "wait_group": f"land_copies(t, t->commits - {values[0]});",
            "wait_all": "land_copies(t, t->commits + 1);",
            "mbarrier": f"land_copies(t, t->commits + 1); arrive(t, {values[0]}, 1, 0);",
        }.get(parts[2], f"copy_async(t, {values[0]}, {values[1]}, {values[3]});")

    def _mbarrier(self, parts, *operands):
        if parts[1] == "arrive":
            expected = self.raw(operands[2]) if "expect_tx" in parts else 0
            return f"arrive(t, {self.raw(operands[1])}, 1, {expected});"
        barrier = f"(*(Barrier*)shared_at(t, {self.raw(operands[-2])}, 8))"
        if parts[1] == "init":
            return (
                f"{barrier} = (Barrier){{0, {self.raw(operands[1])}, {self.raw(operands[1])}, 0}};"
            )
        has_flipped = f"{barrier}.phase != {self.value(operands[2], 'u32')}"
        return f"{self.stop('POLLING')} {self.raw(operands[0])} = {has_flipped};"

    def _tensormap(self, parts, first, *rest):
        if parts[1] == "cp_fenceproxy":
            return f"*(Map*){self.raw(first)} = *(Map*)shared_at(t, {self.raw(rest[0])}, 128);"
        index = f"[{rest[0]}]" * (len(rest) - 1)
        field = f"((Map*)shared_at(t, {self.raw(first)}, 128))->{parts[3]}{index}"
        return f"{field} = {self.raw(rest[-1])};"
