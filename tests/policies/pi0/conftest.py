import shutil

import pytest

from tests.policies.pi0.scene import load


@pytest.fixture(scope="session")
def upstream():
    from tests.policies.pi0 import upstream

    return upstream


@pytest.fixture(scope="session")
def published(upstream, tmp_path_factory):
    """Like LeRobot's LIBERO checkpoint: two cameras, a declared empty one, and no manifest of ours."""
    return upstream.write(tmp_path_factory.mktemp("published"), empty_cameras=1)


@pytest.fixture
def folder(published, tmp_path):
    """A copy of `published` to edit."""
    return shutil.copytree(published, tmp_path / "checkpoint")


@pytest.fixture
def policy(published):
    return load(published)


@pytest.fixture(scope="session")
def published05(upstream, tmp_path_factory):
    return upstream.write(tmp_path_factory.mktemp("published05"), "pi05", empty_cameras=1)


@pytest.fixture(params=["pi0", "pi05"])
def kind(request):
    return request.param


@pytest.fixture
def either(kind, published, published05):
    """The checkpoint of each `kind` in turn."""
    return {"pi0": published, "pi05": published05}[kind]
