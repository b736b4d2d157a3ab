#!/usr/bin/env python
"""Writes a text file as a Megatron indexed dataset whose tokens are its bytes."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from megatron_ntp.compat.quiet import quietly

END_OF_DOCUMENT = 256
TOKENIZER_FLAGS = "--tokenizer-type NullTokenizer --vocab-size 257 --null-tokenizer-eod-id 256"


def python_reference() -> bytes:
    return "\n\n".join(topics.values()).encode()


def write_dataset(text: bytes, prefix: Path) -> int:
    """Each paragraph is a document. Returns the number of tokens."""
    with quietly():
        import numpy
        import torch
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.uint16)
    paragraphs = [part for part in text.replace(b"\r\n", b"\n").split(b"\n\n") if part.strip()]
    for paragraph in paragraphs:
        builder.add_document(torch.tensor([*paragraph, END_OF_DOCUMENT]), [len(paragraph) + 1])
    builder.finalize(f"{prefix}.idx")
    return sum(len(paragraph) + 1 for paragraph in paragraphs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="what to give to --data-path")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    args = parser.parse_args()
    tokens = write_dataset(args.text.read_bytes() if args.text else python_reference(), args.prefix)
    print(f"{tokens} tokens. Train with: --data-path {args.prefix} {TOKENIZER_FLAGS}")
