import shutil

import pytest


@pytest.fixture(scope="session")
def upstream():
    from tests.policies.openvla import upstream

    return upstream


@pytest.fixture(scope="session")
def published(upstream, tmp_path_factory):
    """A folder with no manifest of ours, by kind."""
    folders = {kind: upstream.write(tmp_path_factory.mktemp(kind), kind) for kind in ("openvla", "openvla_oft_l1")}
    return folders | {"openvla_oft": folders["openvla"]}


@pytest.fixture
def folder(published, tmp_path):
    """A copy of the discrete checkpoint to edit."""
    return shutil.copytree(published["openvla"], tmp_path / "checkpoint")


@pytest.fixture
def l1_folder(published, tmp_path):
    return shutil.copytree(published["openvla_oft_l1"], tmp_path / "l1")
