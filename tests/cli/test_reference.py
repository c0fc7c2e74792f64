from pathlib import Path

from tests.cli import reference


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs/cli.md"
    assert page.read_text() == reference.render(), "Run: python -m tests.cli.reference > docs/cli.md"
