import ast

from tests.simulation import mutate
from tests.simulation.mutations import MUTATIONS


def test_each_mutation_still_finds_its_code_and_its_test():
    for rule, (_, _, test) in MUTATIONS.items():
        ast.parse(mutate.mutant(rule)[1], rule)  # or any test would seem to catch it
        assert not test or mutate.tests_of(rule), f"no test's name has {test!r}"
