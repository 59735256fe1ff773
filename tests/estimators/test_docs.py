import doctest
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_api_page_examples_give_their_outputs():
    results = doctest.testfile(str(DOCS / "api.md"), module_relative=False)
    assert results.failed == 0
    assert results.attempted > 30
