"""The texts of llama.py: from prompts to tokens, and from tokens to the console."""

import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from llama_files import read_tokenizer

Tokens = Sequence[int]


class Texts:
    def __init__(self, folder: Path, texts: Sequence[str]) -> None:
        self.tokenizer = read_tokenizer(folder)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.texts, self.prompts = texts, [self.tokenizer.encode(text).ids for text in texts]
        if [] in self.prompts:
            raise ValueError(f"--prompt {texts[self.prompts.index([])]!r} holds no token")

    def show(self, steps: Iterable[Tokens], ends: Collection[int]) -> float:
        """Prints the first text as it grows, and then the others. Returns the tokens per second."""
        from tokenizers.decoders import DecodeStream

        decoders = [DecodeStream(prompt, skip_special_tokens=True) for prompt in self.prompts]
        unprinted, growing = list(self.texts), range(len(decoders))
        marks = [(time.perf_counter(), 0)]
        for tokens in steps:
            marks.append((time.perf_counter(), marks[-1][1] + len(growing)))
            for index in growing:
                unprinted[index] += decoders[index].step(self.tokenizer, tokens[index]) or ""
            print(unprinted[0], end="", flush=True)
            unprinted[0] = ""
            if not (growing := [index for index in growing if tokens[index] not in ends]):
                break
        print(*unprinted, sep="\n\n", end="")
        # The first token's time is the prompt's.
        (start, before), (end, after) = marks[len(marks) > 2], marks[-1]
        return (after - before) / (end - start)


def check_prompts(prompts: Sequence[Tokens], lengths: Tokens, context: int, words: int) -> None:
    """There must be one for each text, whose `lengths` they add to."""
    if len(prompts) != len(lengths):
        raise ValueError(f"{len(prompts)} prompts for a batch of {len(lengths)}")
    for tokens, length in zip(prompts, lengths, strict=True):
        if not 0 < len(tokens) <= context - length:
            raise ValueError(f"{len(tokens)} tokens after {length}: the context is {context}")
        if strays := [token for token in tokens if not 0 <= token < words]:
            raise ValueError(f"token {strays[0]} is not among the model's {words}")
