"""Many steps of the heat equation in one loop, which makes several in each sweep, beside a sweep for each step."""

import pytest
import scientific_cases

pytestmark = pytest.mark.programs
# Each of the two grids takes 200 MB.
SIZE, TINY_SIZE, STEPS = 5000, 600, 96


@pytest.mark.memory(4)
@pytest.mark.group("stencil loops")
@pytest.mark.parametrize("ranks", ["1 rank", "2 ranks"])
def test_heat_steps(contest, request, ranks):
    size = TINY_SIZE if request.config.option.tiny else SIZE
    suffix = "" if ranks == "1 rank" else f" on {ranks}"
    contest.run([scientific_cases.heat_steps, size, STEPS], [f"nkern{suffix}", f"nkern step by step{suffix}"], 0, 3)
    contest.judge(1.8)
