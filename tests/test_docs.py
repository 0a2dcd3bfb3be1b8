import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_list_of_operators_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/list_operators.py"], text=True)
    assert (ROOT / "docs/operators.md").read_text() == written
