"""Writes the wgmma instruction, which names every register of its sums."""


def wgmma_macro(name: str, n: int, k: int, types: str, a_in_registers: bool, options: str) -> str:
    """C for `name(sums, a, b, adds)`, which overwrites the sums unless `adds`.

    `a` is a uint4, or like `b` a `matrix_descriptor`. `options` are its last operands.
    """
    count = n // 2
    inputs = (
        [f'"r"((a).{word})' for word in "xyzw"] if a_in_registers else ['"l"(whole_descriptor(a))']
    )
    a = ", ".join(f"%{count + i}" for i in range(len(inputs)))
    b, adds = count + len(inputs), count + len(inputs) + 1
    inputs += '"l"(whole_descriptor(b))', '"r"(adds)'
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f"PRODUCT_REGISTER((sums)[{i}])" for i in range(count))
    return (
        f'#define {name}(sums, a, b, adds) __asm__ volatile(SM90A "{{ .reg .pred p; '
        f"setp.ne.u32 p, %{adds}, 0; wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} "
        f'{{{registers}}}, {f"{{{a}}}" if a_in_registers else a}, %{b}, p{options}; }}\\n" '
        f": {outputs} : {', '.join(inputs)})"
    )
