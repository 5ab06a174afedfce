"""`python -m tests.fuzz json|view|dialects|exports [libFuzzer flags, such as -max_total_time=600]`.

The corpus grows in the user's cache folder, and an input that crashes is written beside it.
Give such a file in place of the flags to run it alone.
"""

import hashlib
import random
import sys

import atheris
from platformdirs import user_cache_path

with atheris.instrument_imports(include=["spanguard"]):
    from spanguard.dialects import known
    from tests.fuzz.targets import TARGETS

    known()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    name, *flags = sys.argv[1:]
    target = TARGETS[name]
    corpus = user_cache_path("spanguard-tests") / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def mutate_bytes(data: bytes) -> bytes:
        return atheris.Mutate(data, len(data) + 64)

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        mutant = target.mutate(data, random.Random(seed), mutate_bytes)
        return mutant if len(mutant) <= max_size else data

    arguments = [sys.argv[0], f"-artifact_prefix={corpus}-", "-print_final_stats=1", "-timeout=60"]
    arguments += flags
    if all(flag.startswith("-") for flag in flags):
        arguments.append(str(corpus))
    atheris.Setup(arguments, target.run, custom_mutator=mutate)
    atheris.Fuzz()


main()
