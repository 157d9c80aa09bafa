"""The README's commands are the ones that CI runs."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_ci_begins_with_the_readmes_line_for_the_tests():
    generate, test = re.findall(r"^```sh\n(.*)\n```$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert all(os.access(ROOT / line.split()[0], os.X_OK) for line in (generate, test))
    steps = [line for line in (ROOT / ".ci" / "run").read_text().splitlines() if not re.match(r"#|$|set |cd ", line)]
    assert steps[0] == test
