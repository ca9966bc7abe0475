"""Rewrites tests/records from the reference libraries: python -m tools.records TOKENIZERS"""

import argparse
import shutil
from pathlib import Path

import torch

from tools.records import cases, chat, images, language, published, sampling, text, twins
from tools.records.sweep import keys, reference, subjects

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tokenizers", type=Path, help="a folder from tools.tokenizers")
args = parser.parse_args()

out = Path(__file__).parents[2] / "tests/records"
shutil.rmtree(out, ignore_errors=True)
torch.set_grad_enabled(False)
published.record(out / "published")
sampling.record(out)
keys.record_defaults(out / "defaults.json")
text.record(out, args.tokenizers)
chat.record(out)
for name in twins.NAMES:
    cases.record(name)
for name in language.CONFIGS:
    language.record(name)
for name in subjects.SUBJECTS:
    reference.record(name)
images.record(out, args.tokenizers)
