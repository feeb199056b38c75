from concurrent.futures import ThreadPoolExecutor

import torch

from tritoncore_pytorch import threads


def test_instances_at_work_divide_the_budget_until_the_crowd_has_gone(monkeypatch):
    crowd = threads.Crowd(8)

    def count(most):
        with crowd.turn("this", most):
            return torch.get_num_threads()

    def counts():
        yield count(8)
        yield count(3)
        with crowd.turn("that", 8):
            yield count(8)
        yield count(8)
        monkeypatch.setattr(threads, "_MEMORY_SECS", -1)
        yield count(8)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(list, counts()).result() == [8, 3, 4, 4, 8]
