import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from paceline_trainer.modes.allreduce.batch_weights import BatchWeights
from torch import distributed


def test_a_stuck_group_holds_up_no_later_one(monkeypatch):
    is_stuck, thaw = threading.Event(), threading.Event()
    waits = iter([lambda: is_stuck.set() or thaw.wait(), lambda: None])
    monkeypatch.setattr(distributed, "all_reduce", lambda *_, **__: SimpleNamespace(wait=next(waits)))
    group = SimpleNamespace(size=lambda: 2, rank=lambda: 0)
    old, new = BatchWeights(group, 4, 1), BatchWeights(group, 6, 2)
    with ThreadPoolExecutor() as threads:
        try:
            threads.submit(lambda: old.mean_weight)
            assert is_stuck.wait(60)
            assert threads.submit(lambda: (new.mean_weight, new.most_passes)).result(60) == (3, 2)
        finally:
            thaw.set()
