"""Ways of training, each written once. `Setting` runs one as a single process would, or as a rank."""

import contextlib
import copy
import io
import pickle
import random

import torch
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, random_split

import gpupin

STEPS = 20
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Setting:
    def __init__(self, job=None, size=None):
        self.job, self.size = job, size or job.world_size
        self.device = job.device if job else torch.device("cpu")

    def parallel(self, model):
        if self.job is None:
            return model
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(self.job.rank)  # rank 0's must win
        return gpupin.parallel(model)

    def shard(self, loader, **options):
        return gpupin.shard(loader, **options) if self.job else loader

    def no_sync(self, accumulate):
        return gpupin.no_sync() if self.job and accumulate else contextlib.nullcontext()

    def is_rank(self, rank):
        return self.job is not None and self.job.rank == rank

    def batch(self, step):
        """This rank's part of 12 samples. The first feature is positive only in some of rank 0's."""
        x, y = samples(12, step)
        x[:, 0] = x[:, 0].abs() * torch.tensor([1.0] * 3 + [-1.0] * 9)
        parts = (x, y) if self.job is None else (t.chunk(self.job.world_size)[self.job.rank] for t in (x, y))
        return [part.to(self.device) for part in parts]


def samples(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1, keepdim=True).sin()


class Net(nn.Module):
    def __init__(self, outputs=1, **extras):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, outputs)
        for name, extra in extras.items():
            setattr(self, name, extra)

    def render(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())

    def forward(self, x):
        return self.render(x)

    def get_params(self, lr):
        return [{"params": self.parameters(), "lr": lr}]


def sgd(model):
    return torch.optim.SGD(model.get_params(0.02), momentum=0.5, weight_decay=0.01)


def adam(model):
    return torch.optim.AdamW(model.get_params(0.003), weight_decay=0.1, eps=1e-3)


def train(s, step, model=None, optimizer=sgd):
    model = s.parallel(model or Net())
    optimizer = optimizer(model)
    for number in range(STEPS):
        optimizer.zero_grad()
        step(model, *s.batch(number), number)
        optimizer.step()
    return model


def fit(s, predict, model=None, optimizer=sgd):
    return train(s, lambda m, x, y, _: mse_loss(predict(m, x), y).backward(), model, optimizer)


@case
def plain(s):
    return fit(s, lambda m, x: m(x))


@case
def custom_method(s):
    return fit(s, Net.render)


@case
def submodules_called_directly(s):
    return fit(s, lambda m, x: m.c(m.b(m.a(x))))


@case
def parameter_outside_forward(s):
    return fit(s, lambda m, x: m(x) * m.scale, Net(scale=nn.Parameter(torch.ones(1))))


@case
def several_forwards(s):
    return train(s, lambda m, x, y, _: (mse_loss(m(x), y) + m.a(x).square().mean()).backward())


@case
def two_backwards_on_one_graph(s):
    def step(m, x, y, _):
        output = m(x)
        mse_loss(output, y).backward(retain_graph=True)
        output.abs().mean().backward()

    return train(s, step)


@case
def accumulation(s):
    def step(m, x, y, number):
        for part in range(3):
            x, y = s.batch(number * 3 + part)
            with s.no_sync(part < 2 and number % 2):
                (mse_loss(m(x), y) / 3).backward()

    return train(s, step)


@case
def unused_on_one_rank(s):
    def predict(m, x):
        rows = x[:, 0] > 0
        return m(x).index_add(0, rows.nonzero()[:, 0], m.extra(x[rows])) if rows.any() else m(x)

    return fit(s, predict, Net(extra=nn.Linear(4, 1)), adam)


@case
def unused_on_all_ranks(s):
    def step(m, x, y, number):
        mse_loss(m(x) if number % 3 else m(x) + m.extra(x), y).backward()
        assert (m.extra.weight.grad is None) == bool(number % 3)

    return train(s, step, Net(extra=nn.Linear(4, 1)), adam)


@case
def unused_only_once_the_steps_are_quick(s):
    def step(m, x, y, number):
        rows = x[:, 0] > (0 if number == 17 else 99 if number == 18 else -99)
        guess = m(x).index_add(0, rows.nonzero()[:, 0], m.extra(x[rows])) if rows.any() else m(x)
        mse_loss(guess + 0, y).backward()
        assert (m.extra.weight.grad is None) == (number == 18)

    return train(s, step, Net(extra=nn.Linear(4, 1)), adam)


@case
def ranks_that_accumulate_different_numbers_of_pieces(s):
    def step(m, x, y, _):
        pieces = list(
            zip(x.split(2 if s.is_rank(0) else 99), y.split(2 if s.is_rank(0) else 99), strict=True)
        )
        for number, (some_x, some_y) in enumerate(pieces, 1):
            with s.no_sync(number < len(pieces)):
                (mse_loss(m(some_x), some_y) / len(pieces)).backward()

    return train(s, step)


@case
def the_gradient_of_an_input_under_a_summed_loss(s):
    def step(m, x, y, _):
        mse_loss(m(x.requires_grad_()), y, reduction="sum").backward()
        m.zero_grad()
        mse_loss(m((x + x.grad).detach()), y).backward()

    return train(s, step)


@case
def a_loss_that_touches_no_parameter(s):
    def step(m, x, y, _):
        rows = x[:, 0] > 0
        nothing = torch.zeros((), requires_grad=True)
        ((m(x[rows]) - y[rows]).square().sum() / len(x) if rows.any() else nothing).backward()

    return train(s, step)


@case
def normals_from_autograd_grad(s):
    def predict(m, x):
        density = m(x := x.clone().requires_grad_())
        return density + torch.autograd.grad(density.sum(), x, create_graph=True)[0].square().sum(
            1, keepdim=True
        )

    return fit(s, predict)


def checkpointed(reentrant, times):
    def predict(m, x):
        hidden = m.a(x).tanh()
        for _ in range(times):
            hidden = checkpoint(m.b, hidden, use_reentrant=reentrant).tanh()
        return checkpoint(m.c, hidden, use_reentrant=reentrant)

    return predict


@case
def checkpoint_not_reentrant(s):
    return fit(s, checkpointed(False, 2))


@case
def checkpoint_reentrant(s):
    return fit(s, checkpointed(True, 1))


@case
def checkpoint_reentrant_with_a_shared_weight(s):
    return fit(s, checkpointed(True, 2))


@case
def checkpoint_reentrant_on_one_rank(s):
    return fit(s, checkpointed(True, 1) if s.is_rank(0) else Net.render)


@case
def overflow_on_one_rank(s):
    model = s.parallel(Net())
    optimizer, scaler = sgd(model), torch.amp.GradScaler(s.device.type, init_scale=1024.0)
    for number in range(STEPS):
        x, y = s.batch(number)
        optimizer.zero_grad()
        overflows = number in (3, 9) and (s.job is None or s.is_rank(1))
        scaler.scale(mse_loss(model(x), y) * (float("inf") if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    return model


if not hasattr(torch.amp, "GradScaler"):  # before torch 2.3 there is none for the CPU
    del CASES["overflow_on_one_rank"]


@case
def clipping(s):
    def step(m, x, y, _):
        mse_loss(m(x), y).backward()
        nn.utils.clip_grad_norm_(m.parameters(), 0.1)

    return train(s, step)


@case
def gan(s):
    generator, critic = s.parallel(Net(4)), s.parallel(Net())
    for_generator, for_critic = sgd(generator), sgd(critic)
    for number in range(STEPS):
        real, fake = s.batch(number)[0], generator(s.batch(number + 99)[0])
        for_critic.zero_grad()
        softplus(-critic(real)).mean().backward()
        softplus(critic(fake.detach())).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        softplus(-critic(fake)).mean().backward()
        for_generator.step()
    return nn.ModuleList([generator, critic])


@case
def tied_weights(s):
    model = Net(d=nn.Linear(8, 8))
    model.d.weight = model.b.weight
    return fit(s, lambda m, x: m.c(m.d(m.b(m.a(x)).tanh())), model)


@case
def sparse_embedding(s):
    def predict(m, x):
        return m(m.table((x[:, 1].abs() * 9).long() % 30))

    model = Net(table=nn.Embedding(30, 4, sparse=True))
    return fit(s, predict, model, lambda m: torch.optim.SGD(m.parameters(), 0.05))


@case
def frozen_and_thawed(s):
    def step(m, x, y, number):
        m.a.requires_grad_(number >= 7)
        m.c.requires_grad_(number < 14)
        mse_loss(m(x), y).backward()

    return train(s, step)


def densify(s, growth):
    model = s.parallel(Net(points=nn.Parameter(torch.randn(3, 4))))
    optimizer = torch.optim.SGD([{"params": [parameter]} for parameter in model.parameters()], 0.05)
    for number in range(STEPS):
        if number % 6 == 5:
            grown = torch.cat([model.points.data, model.points.data[:growth] / 2])
            model.points = optimizer.param_groups[0]["params"][0] = nn.Parameter(grown)
        x, y = s.batch(number)
        optimizer.zero_grad()
        mse_loss(model(x) + (x @ model.points.T).tanh().mean(1, keepdim=True), y).backward()
        optimizer.step()
    return model


@case
def parameter_replaced(s):
    return densify(s, 2)


@case
def buffer_replaced(s):
    def step(m, x, y, number):
        if number % 4 == 0:
            m.grid = m.grid * 0.9 + 0.1 * m.a.weight.detach().abs().mean()
        mse_loss(m(x) * m.grid, y).backward()

    model = Net()
    model.register_buffer("grid", torch.ones(1))
    return train(s, step, model)


@case
def compiled(s):
    predict = torch.compile(Net.render, backend="aot_eager")
    return fit(s, predict)


@case
def a_compiled_step(s):
    @torch.compile(backend="eager")
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()

    model = s.parallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for number in range(STEPS):
        step(model, optimizer, *s.batch(number))
    return model


@case
def same_object_copies_and_pickles(s):
    original = Net()
    keys, attributes = list(original.state_dict()), set(vars(original))
    model = fit(s, Net.render, original)
    assert (model, type(model), list(model.state_dict()), set(vars(model))) == (
        original,
        Net,
        keys,
        attributes,
    )
    twin, x = copy.deepcopy(model), s.batch(0)[0]
    twin.c.bias.data += 5
    assert (twin(x) - model(x)).mean() > 4
    assert b"gpupin" not in pickle.dumps(model)
    torch.save(model, io.BytesIO())
    return model


@case
def large_parameters(s):
    model = Net(
        wide=nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 1))
    )
    return fit(s, lambda m, x: m(x) + m.wide(x) / 10, model)


# The rest go through a sharded loader.


def loader(s, count, batch_size, seed=0, **options):
    return s.shard(DataLoader(TensorDataset(*samples(count, seed)), batch_size, **options))


def epochs(s, batches, loss=lambda m, batch: mse_loss(m(batch[0]), batch[1]), accumulate=1, count=3):
    model = s.parallel(Net())
    optimizer = sgd(model)
    for _ in range(count):
        for number, batch in enumerate(batches(model), 1):
            with s.no_sync(number % accumulate):
                loss(model, batch).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def simple(s, *args, **options):
    batches = loader(s, *args, **options)
    return epochs(s, lambda _: batches)


@case
def a_batch_that_does_not_divide(s):
    return simple(s, 21, 7, shuffle=True)


@case
def a_short_last_batch(s):
    return simple(s, 17, 6, shuffle=True)


@case
def a_last_batch_smaller_than_the_ranks(s):
    return simple(s, 13, 6, shuffle=True)


@case
def workers(s):
    return simple(s, 17, 6, shuffle=True, num_workers=1, persistent_workers=True)


@case
def a_custom_sampler_and_collate(s):
    def collate(rows):
        return [torch.stack(column) * 2 for column in zip(*rows, strict=True)]

    return simple(s, 10, 6, sampler=WeightedRandomSampler(range(1, 11), 17), collate_fn=collate)


@case
def uneven_batches_accumulate(s):
    batches = loader(s, 19, 6)
    return epochs(s, lambda _: batches, accumulate=2)


@case
def prefetching(s):
    def ahead(source):
        waiting = []
        for x, y in source:
            waiting.append((x.float() * 2, y + 0))
            if len(waiting) > 2:
                yield waiting.pop(0)
        yield from waiting

    batches = loader(s, 25, 6)
    return epochs(s, lambda _: ahead(batches))


@case
def batches_that_are_kept(s):
    batches = list(loader(s, 6 * 35 + 1, 6))
    return epochs(s, lambda _: batches, count=1)


@case
def one_backward_for_a_whole_pass(s):
    batches = loader(s, 17, 6)
    return epochs(
        s, lambda _: [batches], lambda m, all_: torch.stack([mse_loss(m(x), y) for x, y in all_]).mean()
    )


@case
def zipped_loaders(s):
    def loss(m, pair):
        (x, y), (u, _) = pair
        return mse_loss(m(x), y) + 0.5 * m(u).square().mean() + 0.01 * m.a.weight.square().mean()

    labelled, unlabelled = loader(s, 17, 6), loader(s, 19, 7, seed=1)
    return epochs(s, lambda _: zip(labelled, unlabelled, strict=True), loss)


@case
def validation_in_mid_epoch(s):
    def with_validation(model):
        for batch in training:
            with torch.no_grad():
                for x, _ in validation:
                    model(x)
            yield batch

    training, validation = loader(s, 17, 6), loader(s, 11, 5, seed=1)
    return epochs(s, with_validation)


@case
def data_that_passes_through_python(s):
    def loss(m, batch):
        x, y = (torch.tensor(part.tolist(), device=s.device) for part in batch)
        return mse_loss(m(x), y)

    batches = loader(s, 17, 6)
    return epochs(s, lambda _: batches, loss)


@case
def a_compiled_model_on_uneven_batches(s):
    predict, batches = torch.compile(Net.render, backend="aot_eager"), loader(s, 17, 6)
    return epochs(s, lambda _: batches, lambda m, batch: mse_loss(predict(m, batch[0]), batch[1]))


@case
def folds_that_are_drawn_between_passes(s):
    def fold(_):
        return s.shard(DataLoader(random_split(TensorDataset(*samples(20)), [13, 7])[0], 6, shuffle=True))

    return epochs(s, fold)


class Stream(IterableDataset):
    def __iter__(self):
        rows = list(zip(*samples(13), strict=True))
        random.shuffle(rows)
        return iter(rows)


@case
def an_iterable_dataset(s):
    random.seed(0)
    batches = s.shard(DataLoader(Stream(), 6))
    return epochs(s, lambda _: batches)


@case
def items_that_are_whole_batches(s):
    batches = s.shard(DataLoader([samples(7, seed) for seed in range(3)], batch_size=None))
    return epochs(s, lambda _: batches)


def gap(train_with, job):
    """How far this rank's weights are from those of one process."""
    states = []
    for setting in (Setting(size=job.world_size), Setting(job)):
        torch.manual_seed(0)
        with contextlib.nullcontext() if setting.job else gpupin.local():
            states.append(train_with(setting).state_dict())
    alone, together = states
    return max((together[name].cpu() - alone[name]).abs().max().item() for name in alone)
