"""Random bench cases, as command lines, for every driver. Some are invalid on purpose."""

import random

from dnnpy.bench.algorithms import BINARY, ELTWISE, TWINS

FLOATS = ("f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "f4_e2m1", "f64")
INTEGERS = ("s8", "u8", "s32", "s4", "u4")


class Cases:
    """With `modest`, cases keep mostly to what oneDNN's CPU engine implements."""

    def __init__(self, seed, modest=False):
        self.random = random.Random(seed)
        self.modest = modest
        self.types = ("f32", "f32", "bf16", "s8", "u8", "s32") if modest else FLOATS + INTEGERS

    def pick(self, *items):
        return self.random.choice(items)

    def chance(self, probability):
        return self.random.random() < probability

    def dims(self, rank):
        return [self.pick(1, 2, 3, 5, 8, 17) for _ in range(rank)]

    def tag(self, rank, *others):
        letters = list("abcdefgh"[:rank])
        if rank > 1 and self.chance(0.15):
            return self.pick("aBx4b", "aBx16b", "ABx4b2a2b" if not self.modest else "aBx8b")
        return self.pick("abx", "".join(self.random.sample(letters, rank)), *others)

    def eltwise(self):
        alg = self.pick(*ELTWISE)
        alpha, beta = self.pick(-2, -0.5, 0.25, 1), self.pick(1, 1.5, 3)
        return alg, alpha, beta

    def post_ops(self, rank, kinds=("eltwise", "binary", "sum", "prelu", "select")):
        def entry(kind):
            mask, dtype = self.random.randrange(1 << rank), self.pick(*self.types)
            return {
                "eltwise": "{}:{}:{}".format(*self.eltwise()),
                "binary": f"{self.pick(*BINARY)}:{dtype}:{mask}:{self.pick('any', 'abx', 'axb')}",
                "sum": self.pick("sum", "sum:0.5", "sum:-2:1"),
                "prelu": f"prelu:{mask}",
                "select": f"select:{dtype}.{mask}:{self.pick(0, 'per_tensor')}",
            }[kind]

        count = self.pick(0, 0, 1, 1, 2, 3)
        return "--attr-post-ops=" + "+".join(entry(self.pick(*kinds)) for _ in range(count))

    def quants(self, option, rank, types, values, args=("src", "wei", "dst"), chance=0.4):
        def entry(arg):
            dtype, last = self.pick(*types), 1 << rank - 1
            if self.chance(0.4):
                return f"{arg}:{self.pick('common', 'host_scalar')}:{self.pick(*values)}:{dtype}"
            if self.chance(0.4) and rank > 1:
                group = self.pick(32, 32, 64) if self.modest else self.pick(3, 16, 32)
                groups = f"{group}x1" if arg == "wei" else f"1x{group}"
                return f"{arg}:{self.pick('per_tensor', 3 * last // 2)}:{dtype}:{groups}"
            return f"{arg}:{last if self.modest else self.random.randrange(1 << rank)}:{dtype}"

        return f"--attr-{option}=" + "+".join(entry(arg) for arg in args if self.chance(chance))

    def scales(self, rank, **how):
        types = ("f32",) if self.modest else ("f32", "f16", "bf16", "e8m0", "f8_e4m3")
        return self.quants("scales", rank, types, (0.25, 2, 1.25, 0.1), **how)

    def zero_points(self, rank, **how):
        types = ("s32",) if self.modest else (*INTEGERS, "f16")
        return self.quants("zero-points", rank, types, (1, 3), **how)

    def product_types(self):
        dst = self.pick(*self.types)
        if not self.modest:
            return f"{self.pick(*self.types)}:{self.pick(*self.types)}:{dst}"
        decompressed = f"f32:{self.pick('s8', 'u8', 's4', 'u4')}:f32"
        integer = f"{self.pick('s8', 'u8')}:{self.pick('s8', 's8', 'u4')}:{dst}"
        return self.pick("f32:f32:f32", f"bf16:bf16:{dst}", decompressed, integer, integer)

    def matmul(self):
        rank = self.pick(2, 2, 3, 3, 4)
        batch = self.dims(rank - 2)
        m, n = self.pick(1, 2, 7, 16, 33), self.pick(1, 6, 32, 70)
        k = self.pick(2, 64, 128) if self.modest else self.pick(0, 1, 9, 64, 128, 200, 1024)
        src = [self.pick(d, d, d, 1) for d in batch] + [m, k]
        weights = [self.pick(d, 1) for d in batch] + [k, n]
        types = self.product_types()
        tags = [self.pick("any", "abx", "aby") for _ in range(3)]
        if not self.modest and self.chance(0.3):
            tags[self.pick(0, 1, 2)] = self.tag(rank)
        words = ["--matmul", f"--dt={types}", "--attr-fpmath=strict:true"]
        words += [f"--{name}tag={tag}" for name, tag in zip("swd", tags, strict=True)]
        words += [self.post_ops(rank), self.scales(rank, chance=0.3)]
        if not types.startswith(("f32:f32", "bf16:bf16")):
            args = ("wei",) if self.modest and types[0] == "f" else ("src", "wei", "dst")
            words.append(self.zero_points(rank, args=args, chance=0.3))
        if self.chance(0.4):
            dtype = "f32" if self.modest else self.pick(*self.types)
            words += [f"--bia-dt={dtype}", f"--bia_mask={self.random.randrange(1 << rank)}"]
        if self.chance(0.25):
            words += self.matmul_extra(rank, n)
        return [*words, f"{text(src)}:{text(weights)}"]

    def matmul_extra(self, rank, n):
        full, rows = (1 << rank) - 1, 1 << rank - 2
        plain = ["--stag=abx", "--wtag=aby", "--dtag=abx"]
        padded = [(n + 3) * 40 * 20 ** (rank - 3 - axis) for axis in range(rank - 2)] + [n + 3, 1]
        return self.pick(
            [*plain, f"--attr-dropout=0.3:-77:{self.pick('any', 'undef')}:5000000000"],
            [*plain, f"--runtime_dims_masks={self.pick(f'{full}:{full}', f'{rows}:0')}"],
            ["--dtag=", f"--strides=::{text(padded)}"],
            ["--attr-scratchpad=user", "--attr-deterministic=true"],
            ["--attr-rounding-mode=dst:stochastic:5"],
            ["--attr-acc-mode=relaxed", "--attr-fpmath=bf16:true"],
            ["--dt=f8_e4m3", "--attr-zero-points=", "--attr-scales=dst:mx:e8m0:1x32"],
            ["--dt=f4_e2m1", "--attr-zero-points=", "--attr-scales=dst:dynamic_fp:f8_e4m3:1x16"],
            [
                "--dt=s8:u8:f32",
                "--attr-scales=src:per_tensor:f32:1x32",
                "--attr-zero-points=wei:per_ocic:u8:64x1",
                "--attr-precomputed-reductions=src:per_tensor:s32:1x32",
            ],
        )

    def ip(self):
        spatial = self.pick("", "", "iw3", "ih2iw3", "id2")
        rank = {"": 2, "iw3": 3, "ih2iw3": 4, "id2": 5}[spatial]
        direction = self.pick("FWD_B", "FWD_I", "BWD_D", "BWD_W", "BWD_WB")
        words = ["--ip", f"--dir={direction}", f"--dtag={self.pick('any', 'ab', 'ba')}"]
        words += [f"--{name}tag={self.tag(rank, 'any', 'axb')}" for name in "sw"]
        if direction.startswith("FWD"):
            scales = self.pick("", "wei:per_oc", "src:common:0.5+dst:common:4")
            words += [f"--dt={self.product_types()}", f"--attr-scales={scales}", self.post_ops(2)]
        elif not self.modest:
            words.append(f"--dt={self.pick('f32', 'bf16', 'f32:f16:f16')}")
        mb, ic, oc = self.pick(1, 2, 19), self.pick(1, 16, 35), self.pick(1, 10, 64)
        return [*words, f"mb{mb}ic{ic}{spatial}oc{oc}"]

    def reorder(self):
        rank = self.pick(1, 2, 3, 4, 5)
        types = FLOATS[:5] + INTEGERS[:3] if self.modest else self.types
        words = ["--reorder", f"--sdt={self.pick(*types)}", f"--ddt={self.pick(*types)}"]
        words += [f"--stag={self.tag(rank)}", f"--dtag={self.tag(rank)}"]
        if self.chance(0.5):
            both = {"args": ("src", "dst"), "chance": 0.3}
            words += [self.scales(rank, **both), self.zero_points(rank, **both)]
            words.append(f"--attr-post-ops={self.pick('', 'sum:0.5')}")
            words.append(f"--runtime-dim-mask={self.pick(0, 0, 0, 1, 63)}")
        return [*words, text(self.dims(rank))]

    def concat(self):
        rank, count = self.pick(1, 2, 3, 4), self.pick(1, 2, 2, 3, 5)
        axis, dims = self.random.randrange(rank), self.dims(rank)
        shapes = [
            [*dims[:axis], self.pick(0, 1, 4, 16, 19), *dims[axis + 1 :]] for _ in range(count)
        ]
        return [
            "--concat",
            f"--sdt={self.pick(*self.types)}",
            f"--ddt={self.pick(*self.types)}",
            "--stag=" + ":".join(self.tag(rank) for _ in range(self.pick(1, count))),
            f"--dtag={self.tag(rank, 'any', 'undef')}",
            f"--axis={axis}",
            f"--attr-scales={self.pick('', 'msrc0:common:1.5')}",
            ":".join(map(text, shapes)),
        ]

    def binary(self):
        rank = self.pick(1, 2, 3, 4)
        dims = self.dims(rank)
        shapes = [[self.pick(d, d, d, 1) for d in dims], [self.pick(d, 1) for d in dims]]
        return [
            "--binary",
            f"--alg={self.pick(*BINARY, 'select')}",
            f"--sdt={self.pick(*self.types)}:{self.pick(*self.types)}",
            f"--ddt={self.pick(*self.types)}",
            f"--stag={self.tag(rank)}:{self.tag(rank, 'any')}",
            f"--inplace={self.chance(0.1)}",
            f"--attr-scales={self.pick('', 'src:common:0.5+src1:common:3')}",
            self.post_ops(rank, ("eltwise", "binary", "sum")),
            ":".join(map(text, shapes)),
        ]

    def eltwise_driver(self):
        rank = self.pick(2, 3, 4)
        alg, alpha, beta = self.eltwise()
        alg += "_dst" * (alg in TWINS and self.chance(0.4))
        words = ["--eltwise", f"--alg={alg}", f"--alpha={alpha}", f"--beta={beta}"]
        words += [f"--dt={self.pick('f32', *self.types)}", f"--tag={self.tag(rank)}"]
        words.append("--dir=BWD_D" if self.chance(0.5) else self.post_ops(rank, ("binary",)))
        return [*words, f"--inplace={self.chance(0.3)}", text(self.dims(rank))]

    def sdpa(self):
        batch, kv_heads, queries, keys = self.dims(4)
        size, heads = self.pick(5, 16, 64), kv_heads * self.pick(1, 3)
        shapes = [batch, heads, queries, size], [batch, kv_heads, size, keys]
        masks = (
            "none",
            "buffer",
            "buffer_1d",
            "buffer_2d",
            "causal_top_left",
            "causal_bottom_right",
        )
        return [
            "--sdpa",
            f"--dt={self.pick('f32', 'f16', 'bf16')}",
            *(f"--{name}tag={self.tag(4, 'any')}" for name in "qkvd"),
            f"--mask={self.pick(*masks)}",
            ":".join(map(text, (*shapes, [batch, kv_heads, keys, self.pick(size, 8)]))),
        ]

    def space(self, keys):
        """The text of one to three spatial axes, and the rank."""
        values = {
            "i": (5, 9, 18),
            "o": (3, 20),
            "k": (1, 2, 3),
            "s": (1, 2),
            "d": (0, 1),
            "p": (0, 1),
        }
        axes = self.pick("w", "hw", "dhw")
        return "".join(f"{k}{a}{self.pick(*values[k])}" for a in axes for k in keys), len(axes) + 2

    def plain_types(self, *options):
        return [f"--{name}={self.pick('f32', 'f16', 'bf16', 's8', 'u8')}" for name in options]

    def conv(self, driver="conv"):
        space, rank = self.space("iksdp")
        types = self.pick("f32", "bf16", "u8:s8:f32", "s8:s8:u8")
        words = [f"--{driver}", f"--dt={types}", self.post_ops(rank)]
        words += [f"--{name}tag={self.tag(rank, 'any', 'any')}" for name in "sd"]
        if "8" in types:
            words += ["--attr-scales=wei:per_oc", f"--attr-zero-points=src:{self.pick(0, 2)}"]
        return [*words, self.pick("ic3oc17", "g2ic8oc6", "g9ic9oc9") + space]

    def deconv(self):
        return self.conv("deconv")

    def pool(self):
        space, rank = self.space("iksdp")
        words = [f"--alg={self.pick('max', 'avg_p', 'avg_np')}", f"--tag={self.tag(rank, 'axb')}"]
        return ["--pool", *words, *self.plain_types("dt"), self.post_ops(rank), f"ic17{space}"]

    def resampling(self):
        space, rank = self.space("io")
        words = [f"--alg={self.pick('nearest', 'linear')}", f"--tag={self.tag(rank, 'axb')}"]
        words += [*self.plain_types("sdt", "ddt"), self.post_ops(rank)]
        return ["--resampling", *words, f"ic9{space}"]

    def two_tensors(self, rank):
        tags = f"--stag={self.tag(rank)}", f"--dtag={self.tag(rank, 'any')}"
        return [*tags, *self.plain_types("sdt", "ddt"), self.post_ops(rank)]

    def reduction(self):
        src = [7, *self.dims(self.pick(0, 1, 3))]
        dst = [1, *(self.pick(dim, 1) for dim in src[1:])]
        alg = self.pick("sum", "mul", "max", "min", "mean", "norm_lp_max", "norm_lp_power_p_sum")
        words = [f"--alg={alg}", f"--p={self.pick(1, 2, 3)}", *self.two_tensors(len(src))]
        return ["--reduction", *words, f"{text(src)}:{text(dst)}"]

    def softmax(self):
        dims = self.dims(self.pick(2, 4))
        words = [f"--alg={self.pick('softmax', 'logsoftmax')}", f"--axis={self.pick(0, 1)}"]
        return ["--softmax", *words, *self.two_tensors(len(dims)), text(dims)]

    def norm(self, rank):
        words = [f"--flags={self.pick('', 'C', 'CH', 'GH')}", f"--tag={self.tag(rank, 'axb')}"]
        return [*words, *self.plain_types("dt"), self.post_ops(rank)]

    def lnorm(self):
        dims = self.dims(self.pick(2, 3))
        return ["--lnorm", *self.norm(len(dims)), text(dims)]

    def gnorm(self):
        space, rank = self.space("i")
        return ["--gnorm", *self.norm(rank), f"g{self.pick(1, 3, 12)}ic12{space}"]

    def of(self, driver):
        return getattr(self, "eltwise_driver" if driver == "eltwise" else driver)()


def text(dims):
    return "x".join(map(str, dims))
