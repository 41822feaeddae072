import subprocess
import sys
from pathlib import Path

import pytest

import vla_rl_sims

CALLER = """
from constant import VALUE
from vla_rl_sims.numba_cache import cached_jit
@cached_jit()
def value():
    return VALUE
print(value(), sum(value.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_machine_code_is_reused_until_a_neighbouring_file_changes(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)

    def run(value):
        (tmp_path / "constant.py").write_text(f"VALUE = {value}")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_no_module_uses_the_plain_cache():
    sources = Path(vla_rl_sims.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text(encoding="utf-8")] == ["numba_cache.py"]
