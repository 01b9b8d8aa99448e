import pytest
import torch


@pytest.fixture
def three_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)
