import pytest


@pytest.fixture(autouse=True, scope="package")
def _graphs_are_simulated_without_a_gpu():
    pytest.importorskip("triton")
    from regraft.replay.gpu import cuda_graphs
    from tests.gpu import simulation
    from tests.kernels.triton.harness import DEVICE

    with pytest.MonkeyPatch.context() as patch:
        if DEVICE.type == "cpu":
            patch.setattr(cuda_graphs, "capturer_for", lambda device: simulation.Capturer())
        yield
