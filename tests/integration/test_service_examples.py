"""The shop and PostgreSQL examples, run as a user would. Times are compared only to each other."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def table_printed_by(example, directory):
    result = subprocess.run(
        [sys.executable, EXAMPLES / example], cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    lines = result.stdout.split("\n\n")[0].splitlines()[1:]
    return [line.split() for line in lines if not line.startswith(" ")]


def test_the_shop_refuses_charges_while_payments_is_slow_and_serves_the_rest(tmp_path):
    rows = {
        (phase, route): dict(zip(("sent", 200, 503, "ms"), map(int, figures), strict=True))
        for phase, route, *figures in table_printed_by("shop.py", tmp_path)
    }
    charge = rows["slow", "/charge"]
    assert charge[503] > charge["sent"] / 3
    assert charge[200] + charge[503] == charge["sent"]
    for route in ("/products", "/delivery"):
        assert rows["slow", route][200] >= 0.95 * rows["slow", route]["sent"]
        assert rows["slow", route]["ms"] < charge["ms"] / 2
    for phase in ("healthy", "recovered"):
        assert rows[phase, "/charge"][200] > 0.7 * rows[phase, "/charge"]["sent"]


@pytest.mark.alone
def test_auto_spares_postgres_the_queue_that_the_widest_limit_builds(tmp_path):
    *sweep, (policy, limit, _, latency) = table_printed_by("postgres.py", tmp_path)
    assert [int(row[1]) for row in sweep] == [1, 2, 4, 8, 16, 32, 64]
    assert policy == "Auto"
    assert int(limit) < 64
    assert float(latency) < float(sweep[-1][3])
