"""Rewrites tests/records/sweep, or some subjects in it: python -m tools.records.sweep [NAME]"""

import argparse

import torch

from tools.records.sweep import reference, subjects

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(subjects.SUBJECTS)}")
torch.set_grad_enabled(False)
for name in parser.parse_args().names or subjects.SUBJECTS:
    reference.record(name)
