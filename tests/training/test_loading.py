import pickle
from contextlib import nullcontext

import numpy
import pytest

import gpupin

three_ranks = pytest.mark.gpus(3, ranks=3, strict=True)


def everyones(value):
    import torch.distributed as dist

    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@three_ranks
def test_each_rank_loads_only_its_share_onto_its_gpu():
    import torch

    class Counting(torch.utils.data.Dataset):
        loaded = []  # noqa: RUF012

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    job = gpupin.init()
    loader = gpupin.shard(torch.utils.data.DataLoader(Counting(), 6))
    assert (len(loader), loader.batch_size) == (2, 6)
    assert [(type(x), x.device) for x in loader] == [(torch.Tensor, job.device)] * 2
    assert everyones(Counting.loaded) == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]


@three_ranks
@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_agree_on_the_order_while_augmentation_and_dropout_differ(workers):
    import torch

    def augment(rows):
        return torch.tensor(rows), torch.rand(1).item(), numpy.random.rand()

    gpupin.init(seed=0)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = gpupin.shard(
        torch.utils.data.DataLoader(range(9), 9, shuffle=True, collate_fn=augment, **options)
    )
    orders = []
    for _ in range(2):
        ((indices, *noise),) = loader
        orders.append(gpupin.gather(indices).tolist())
        assert all(len(set(everyones(draw))) == 3 for draw in (*noise, torch.rand(1, device="cuda").item()))
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(9))
    assert orders[0] != orders[1]


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_an_endless_sampler_and_a_prefetching_thread():
    import itertools
    from concurrent.futures import ThreadPoolExecutor

    import torch

    job = gpupin.init()
    endless = (n % 5000 for n in itertools.count())
    loader = gpupin.shard(torch.utils.data.DataLoader(range(5000), 1000, sampler=endless))
    job.barrier()
    firsts = (
        ThreadPoolExecutor().submit(lambda: [x[0].item() for x in itertools.islice(loader, 140)]).result()
    )
    assert firsts == [n * 1000 % 5000 + 500 * job.rank for n in range(140)]


@three_ranks
def test_gather_takes_containers_and_rows_of_any_kind():
    import torch

    job = gpupin.init()
    rows = [{"x": n, "name": f"n{n}"} for n in range(4)]
    loader = gpupin.shard(torch.utils.data.DataLoader(rows, 3))
    first, last = loader  # fetched ahead, and both give each rank one row
    assert gpupin.gather({"x": first["x"] + 0})["x"].tolist() == [0, 1, 2]
    assert gpupin.gather(last["x"]).tolist() == [3]
    names, array = gpupin.gather((first["name"] + last["name"], numpy.zeros((2, 5))))
    assert (names, array.shape) == (["n0", "n1", "n2", "n3"], (4, 5))
    assert (
        gpupin.gather(torch.tensor(job.rank, device=job.device)).tolist()
        == gpupin.gather(job.rank)
        == [0, 1, 2]
    )
    with pytest.raises(gpupin.GpupinError, match="stand-ins"):
        gpupin.gather(torch.ones(5))
    assert type(pickle.loads(pickle.dumps(last["x"]))) is torch.Tensor
    assert repr(last["x"]).startswith("tensor([3]")


@pytest.mark.gpus(1)
def test_alone_every_call_is_what_the_plain_code_would_do():
    import torch

    model = gpupin.sync(gpupin.parallel(torch.nn.Linear(1, 1)))
    for x in gpupin.shard(torch.utils.data.DataLoader(torch.ones(3, 1), 1)):
        with gpupin.no_sync():
            loss = gpupin.backward(lambda x: model(x).mean(), x)
        assert gpupin.gather(x).tolist() == [[1]]
    assert (loss.is_cuda, model.bias.grad.item()) == (True, 3)


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_gather_tells_two_passes_apart_or_says_that_it_cannot():
    import torch

    def rows(count, batch_size):
        return torch.cat(list(gpupin.shard(torch.utils.data.DataLoader(torch.arange(count), batch_size))))

    nine, ten = rows(9, 4), rows(10, 4)  # five rows on each rank, in both
    assert gpupin.gather(nine).tolist() == list(range(9))
    with pytest.raises(gpupin.GpupinError, match="cannot tell which pass"):
        gpupin.gather(ten)
    rows(12, 4)
    with pytest.warns(UserWarning, match="newest pass") if gpupin.init().is_main else nullcontext():
        assert gpupin.gather(rows(12, 6)).tolist() == list(range(12))
    assert gpupin.gather(torch.ones(3, 2) if gpupin.init().rank else torch.tensor([])).shape == (3, 2)
    with pytest.raises(gpupin.GpupinError, match=r"shapes \[1\] and \[1, 1\]"):
        gpupin.gather(torch.ones([1] * (1 + gpupin.init().rank)))


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_gather_fills_up_rows_that_were_padded_to_different_lengths():
    import torch

    rank = gpupin.init().rank

    def gathered(pad, /, **options):
        rows = [[[5, 6], [7, pad]], [[1, 2, 3, 4], [8, pad, pad, pad]]][rank]
        return gpupin.gather(torch.tensor(rows), **options).tolist()

    for pad, options in [(0, {}), (-100, {}), (9, {"pad": 9})]:
        assert gathered(pad, **options) == [
            [5, 6, pad, pad],
            [7, pad, pad, pad],
            [1, 2, 3, 4],
            [8, pad, pad, pad],
        ]
    with nullcontext() if rank else pytest.warns(UserWarning, match="pad=9"):
        gathered(9)
    assert gpupin.gather(numpy.ones((1, 1 + rank))).tolist() == [[1, 0], [1, 1]]


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_a_sharded_loader_is_a_data_loader():
    from torch.utils.data import DataLoader

    plain = DataLoader(range(4), 4)
    plain.extra = "kept"
    loader = gpupin.shard(plain)
    loader.collate_fn = sum
    assert isinstance(loader, DataLoader)
    assert (loader.dataset, loader.extra, list(loader)) == (range(4), "kept", [[1, 5][gpupin.init().rank]])


@three_ranks
def test_shard_cuts_a_batch_that_the_script_made():
    import torch

    job = gpupin.init()
    batch = {
        "x": torch.arange(8).view(2, 4),
        "lengths": numpy.arange(4),
        "names": list("abcd"),
        "scale": torch.ones(2),
    }
    share, rows = gpupin.shard(batch, dim=1), [slice(0, 2), slice(2, 3), slice(3, 4)][job.rank]
    assert share["x"].view(-1).tolist() == batch["x"][:, rows].flatten().tolist()
    assert (share["lengths"].tolist(), share["names"]) == ([0, 1, 2, 3][rows], list("abcd")[rows])
    assert (share["scale"].shape, share["x"].device) == ((2,), job.device)
    with nullcontext() if job.rank else pytest.warns(UserWarning, match="different batches"):
        gpupin.shard(torch.full((3,), job.rank))
    with pytest.raises(gpupin.GpupinError, match="3 samples on rank 0, and one of 4"):
        gpupin.shard(torch.ones(3 + job.rank))
    for bad, options, words in [(range(3), {}, "not range"), (torch.ones(3), {"dim": 1}, "no dimension 1")]:
        with pytest.raises(gpupin.GpupinError, match=words):
            gpupin.shard(bad, **options)


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_datasets_that_differ_at_equal_length_are_warned_of(recwarn):
    import torch
    from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

    rank = gpupin.init().rank

    class Holding(Dataset):
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index

    def told(dataset):
        recwarn.clear()
        iter(gpupin.shard(DataLoader(dataset, 2)))
        return rank == 0 and "datasets differ" in " ".join(str(warning.message) for warning in recwarn)

    order = [0, 1, 2, 3] if rank else [0, 2, 1, 3]
    differing = [
        TensorDataset(torch.tensor(order)),
        Holding(files=[(f"/data/{n}.jpg", 0) for n in order]),
        ConcatDataset([Holding(array=numpy.array(order))]),
        [torch.tensor([n]) for n in order],
    ]
    assert [told(dataset) for dataset in differing] == [rank == 0] * 4
    assert not told(Holding(files=[f"/copy{rank}/{n}.jpg" for n in range(4)], rank=rank, cache=order))


@pytest.mark.gpus(ranks=2, strict=True, timeout="5m")
def test_after_a_pass_ranks_that_were_seeded_alike_draw_alike_again():
    import torch

    job = gpupin.init(seed=0)
    loader = gpupin.shard(torch.utils.data.DataLoader(range(2), 2, generator=torch.Generator()))
    inside = [numpy.random.rand() for _ in range(3) for _ in loader]
    assert len({draw for draws in everyones(inside) for draw in draws}) == 6
    assert len(set(everyones((torch.rand(1).item(), numpy.random.rand())))) == 1
    gpupin.init(seed=0)
    assert [numpy.random.rand() for _ in range(3) for _ in loader] == inside
    assert len(set(everyones(torch.rand(1, device="cuda").item()))) == 2
    gpupin.parallel(torch.nn.Linear(1, 1)).bias.mean().backward()  # training goes on, as on kept batches
    assert len(set(everyones(numpy.random.rand()))) == 2
    job.seed_per_rank()
    list(loader)
    assert len(set(everyones(torch.rand(1).item()))) == 2


@pytest.mark.slow
def test_the_history_of_the_scripts_own_batches_does_not_grow_for_ever():
    from gpupin.in_job.training.data.batch_shares import Cut, Pass, Share

    def size_after(steps):
        within = Pass("batches", is_endless=True)
        for _ in range(steps):
            within.add(Share(Cut(1), 0, 2, within.name))
        return len(within.cuts) + len(within.recent) + len(within.short_batches)

    assert size_after(5000) == size_after(6000)
