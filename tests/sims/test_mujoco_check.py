import pytest

from vla_rl.contracts import InputError
from vla_rl_sims.imports import refuse_mixed_mujoco


def test_two_distributions_of_other_versions_are_refused_with_the_repair(tmp_path, monkeypatch):
    refuse_mixed_mujoco()
    for name, version in (("mujoco", "3.3.2"), ("mujoco_core", "4.2.0")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"mujoco 3\.3\.2 and mujoco-core 4\.2\.0.*pip install mujoco==3\.3\.2"):
        refuse_mixed_mujoco()
