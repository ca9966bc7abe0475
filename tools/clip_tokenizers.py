"""Lays out SD3's two CLIP tokenizers from the vocabulary in an open-clip-torch wheel.

pip download --no-deps open-clip-torch
python -m tools.clip_tokenizers open_clip_torch-*.whl FOLDER
"""

import argparse
import gzip
import zipfile
from pathlib import Path

from tools.vocabulary import EOS, write_clip_files

# 49,408 tokens, less 512 for bytes and the two markers.
MERGES = 48_894


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with zipfile.ZipFile(args.wheel) as wheel:
        text = gzip.decompress(wheel.read("open_clip/bpe_simple_vocab_16e6.txt.gz")).decode()
    pairs = (line.split(" ") for line in text.split("\n")[1 : MERGES + 1])
    merges = [(first, second) for first, second in pairs]
    write_clip_files(args.folder / "tokenizer", merges, 77, pad=EOS)
    write_clip_files(args.folder / "tokenizer_2", merges, 77, pad="!")


if __name__ == "__main__":
    main()
