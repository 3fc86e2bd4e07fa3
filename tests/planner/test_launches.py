"""The launches and waits of a token on a GPU: in the real code, and in the plan."""

import pytest

from benchmarks import hollow_models, launches
from tests.cli.test_plan import ask


@pytest.mark.slow
@pytest.mark.parametrize("case", launches.MAX_LAUNCHES)
def test_a_token_keeps_to_its_limits(case, tmp_path):
    counts = launches.count(hollow_models.WRITERS[case](tmp_path))
    assert counts["waits"] == 1
    assert 0.75 * launches.MAX_LAUNCHES[case] < counts["launches"] <= launches.MAX_LAUNCHES[case]


def test_a_plan_adds_launches_and_waits_to_the_time_of_reading_the_weights():
    plan = ask("plan", "llama-3.2-1b", "--hardware", "h200", "--draft", "none")
    assert plan["uncalibrated"]
    # Its 16 blocks launch 242 kernels in a graph, and it waits once.
    assert 1 / plan["tokens_per_second"] == pytest.approx(
        242 * 2e-6 + 1e-4 + plan["active_bytes"] / (0.8 * 4.8e12), rel=0.05
    )
