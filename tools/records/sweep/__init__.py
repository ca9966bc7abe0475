"""Changes each key of each configuration, one at a time, and records what the reference makes.

The keys come from the reference classes' own signatures. tests/suite/sweep.rs demands of each
change the recorded result, or a refusal that names the key.
"""
