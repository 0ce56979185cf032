import pytest

from tests.engines.rig import Rig


@pytest.fixture
async def rig(model_dir):
    async with Rig(model_dir) as rig:
        yield rig


@pytest.fixture(params=["whole", "cumulative", "incremental"])
def mode(request):
    """Options for a fake, and fields for a request, for each way in which a reply can travel."""
    return {"incremental": request.param == "incremental"}, {"stream": request.param != "whole"}
