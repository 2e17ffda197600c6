"""More ways of training, in which the samples take unusual paths through the model or the loader. See cases.py."""

import math

import torch
from cases import Net, case, loader, samples, sgd
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def run(s, model, batches, loss, epochs=2):
    model = s.parallel(model)
    optimizer, batches = sgd(model), batches()
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()
    return model


# BatchNorm


def normed(m, x, y):
    return F.mse_loss(m.c(m.norm(m.a(x)).tanh()), y)


@case
def batch_norm(s):
    return run(s, Net(norm=nn.BatchNorm1d(8)), lambda: loader(s, 6 * 10 + 4, 6), normed)


@case
def batch_norm_with_shares_of_one_row_or_none(s):
    return run(s, Net(norm=nn.BatchNorm1d(8, momentum=None)), lambda: loader(s, 8, 3), normed)


@case
def batch_norm_of_images_in_a_checkpoint(s):
    def loss(m, x, y):
        images = m.a(x).view(-1, 2, 2, 2)
        return F.mse_loss(m.c(checkpoint(m.block, images, use_reentrant=False).flatten(1)), y)

    block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2, affine=False), nn.ReLU(inplace=True))
    return run(s, Net(block=block), lambda: loader(s, 14, 6), loss)


@case
def batch_norm_under_a_gradient_penalty(s):
    def loss(m, x, _):
        scores = m.c(m.norm(m.a(x.requires_grad_())).tanh())
        (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return gradient.square().sum(1).mean()

    return run(s, Net(norm=nn.BatchNorm1d(8)), lambda: loader(s, 14, 6), loss)


@case
def batch_norm_on_a_ranks_own_data(s):
    return run(s, Net(norm=nn.BatchNorm1d(8)), lambda: [s.batch(step) for step in range(4)], normed)


@case
def batch_norm_on_fixed_noise_on_one_rank(s):
    def loss(m, x, y):
        if s.job is None or s.is_rank(0):
            with torch.no_grad():
                m.norm(torch.arange(56.0, device=s.device).view(7, 8).sin())
        return normed(m, x, y)

    return run(s, Net(norm=nn.BatchNorm1d(8)), lambda: loader(s, 12, 6), loss)


@case
def other_norms(s):
    norms = nn.Sequential(
        nn.GroupNorm(2, 2), nn.InstanceNorm1d(2, affine=True), nn.LayerNorm(4), nn.Flatten()
    )
    return run(
        s,
        Net(norms=norms),
        lambda: loader(s, 16, 6),
        lambda m, x, y: F.mse_loss(m.c(m.norms(m.a(x).view(-1, 2, 4))), y),
    )


# Sequences


def stateful(s, **options):
    state = []

    def loss(m, x, y):
        outputs, hidden = m.rnn(x[None], state.pop() if state else None)
        state.append(hidden.detach())
        return F.mse_loss(m.c(outputs[0]), y, reduction="sum") / len(x)

    return run(s, Net(rnn=nn.GRU(4, 8)), lambda: loader(s, 48, 6, **options), loss)


@case
def state_that_is_carried_between_batches(s):
    return stateful(s)


@case
def state_that_is_carried_while_workers_load_ahead(s):
    return stateful(s, num_workers=1)


@case
def time_major_state_that_is_sized_from_the_batch_size(s):
    model = s.parallel(Net(rnn=nn.LSTM(4, 8)))
    optimizer, series = sgd(model), samples(15 * 12)[0].view(15, 12, 4)
    hidden = [torch.zeros(1, 12 // (s.job.world_size if s.job else 1), 8, device=s.device)] * 2
    for part in series.split(3):
        x = s.shard(part, dim=1)
        optimizer.zero_grad()
        outputs, hidden = model.rnn(x, [each.detach() for each in hidden])
        errors = (model.c(outputs) - x[..., :1]).square()
        (errors.sum() / x.size(1) + errors.mean() / 4).backward()
        optimizer.step()
    return model


def sequences(s):
    def collate(rows):
        return pad_sequence(rows), torch.tensor([len(row) for row in rows])

    data = [samples(1 + number * 7 % 4, number)[0] for number in range(25)]
    return s.shard(DataLoader(data, 12, collate_fn=collate))


@case
def packed_sequences(s):
    def loss(m, x, lengths):
        packed, (last, _) = m.rnn(pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))
        outputs, _ = pad_packed_sequence(packed)
        return m.c(last[-1]).square().mean() + outputs.square().sum() / lengths.sum() + packed.data.mean()

    return run(s, Net(rnn=nn.LSTM(4, 8)), lambda: sequences(s), loss)


@case
def sequences_that_the_script_sorts_and_packs(s):
    def loss(m, x, lengths):
        lengths, order = lengths.sort(descending=True)
        _, last = m.rnn(pack_padded_sequence(x[:, order], lengths.tolist()))
        return F.mse_loss(m.c(last[0][order.argsort()]), x[0, :, :1])

    return run(s, Net(rnn=nn.GRU(4, 8)), lambda: sequences(s), loss)


@case
def a_loop_over_each_ranks_own_number_of_time_steps(s):
    def loss(m, x, lengths):
        hidden, added = x.new_zeros(x.size(1), 8), 0
        for time in range(len(x)):
            hidden = m.cell(x[time], hidden)
            added = added + (m.c(hidden)[:, 0].square() * (lengths > time)).sum()
        return added / lengths.sum()

    return run(s, Net(cell=nn.GRUCell(4, 8)), lambda: sequences(s), loss)


@case
def a_transformer_over_padded_sequences(s):
    def loss(m, x, lengths):
        padding = torch.arange(len(x), device=s.device) >= lengths[:, None]
        return m.layer(x, src_key_padding_mask=padding)[~padding.T][:, 0].square().mean()

    return run(s, Net(layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0)), lambda: sequences(s), loss)


@case
def graphs_that_are_joined_into_one(s):
    def collate(graphs):
        starts = torch.tensor([0, *map(len, graphs)]).cumsum(0)
        edges = [
            torch.stack([torch.arange(len(g)), torch.arange(len(g)).roll(1)]) + at
            for g, at in zip(graphs, starts, strict=False)
        ]
        owners = torch.cat([torch.full((len(graph),), number) for number, graph in enumerate(graphs)])
        return torch.cat(graphs), torch.cat(edges, 1), owners, torch.stack([graph.sum() for graph in graphs])

    def loss(m, nodes, edges, owners, y):
        hidden = m.a(nodes)
        hidden = torch.zeros_like(hidden).index_add(0, edges[1], hidden[edges[0]]).tanh()
        return F.mse_loss(m.c(hidden.new_zeros(len(y), 8).index_add(0, owners, hidden))[:, 0], y.tanh())

    data = [samples(2 + number % 3, number)[0] for number in range(19)]
    return run(s, Net(), lambda: s.shard(DataLoader(data, 6, collate_fn=collate)), loss)


# One row for each rank


def one_row_each(s, loss):
    return run(s, Net(), lambda: loader(s, 4 * s.size, s.size), loss)


@case
def one_row_each_and_a_mean_in_steps(s):
    return one_row_each(s, lambda m, x, y: 1 * F.mse_loss(m(x).squeeze(), y.squeeze()) / 2)


@case
def one_row_each_and_a_sum_by_the_rows(s):
    return one_row_each(s, lambda m, x, y: F.mse_loss(m(x), y, reduction="sum") / len(x))


@case
def one_row_each_and_a_sum_by_a_constant(s):
    return one_row_each(s, lambda m, x, y: F.mse_loss(m(x), y, reduction="sum") / 4)


@case
def one_row_each_and_a_sum_in_python(s):
    return one_row_each(
        s, lambda m, x, y: sum(F.mse_loss(a, b) for a, b in zip(m(x), y, strict=True)) / len(x)
    )


# Modules that are trusted after their first calls


class WithSideLoss(nn.Linear):
    def forward(self, x):
        outputs = super().forward(x)
        self.side_loss = outputs.square().sum().sqrt()
        return outputs


@case
def a_loss_that_a_module_keeps_as_an_attribute(s):
    def loss(m, x, y):
        return F.mse_loss(m(x), y) + 0.1 * m.b.side_loss

    return run(s, Net(b=WithSideLoss(8, 8)), lambda: loader(s, 7 * 20, 7), loss, 1)


@case
def features_that_a_hook_collects(s):
    model, features = Net(), []
    model.a.register_forward_hook(lambda _module, _inputs, output: features.append(output))
    return run(
        s,
        model,
        lambda: loader(s, 7 * 20, 7),
        lambda m, x, y: m(x).mean() + 0.01 * features.pop().abs().sum(),
        1,
    )


@case
def a_guard_against_nan(s):
    def loss(m, x, y):
        labels = torch.where(y[:, 0] > 0.8, 1, -100)
        value = (
            F.cross_entropy(m(x), labels)
            + m(x)[labels > 0].mean()
            + (m(x)[:, 0] * (labels > 0)).sum() / (labels > 0).sum()
        )
        assert math.isfinite(value.item())
        return value

    x, y = samples(24)
    y = (torch.arange(24) % 6 < 2).float()[:, None]
    return run(s, Net(2), lambda: s.shard(DataLoader(TensorDataset(x, y), 6)), loss)


@case
def an_evaluation_under_inference_mode_between_steps(s):
    def loss(m, x, y):
        with torch.inference_mode():
            target = m(x).reshape(len(x), -1).double().softmax(1).float()
        return F.mse_loss(m(x), y * target.clone(), reduction="sum") * 0.1

    return run(s, Net(), lambda: loader(s, 14, 6), loss)


@case
def inputs_and_targets_that_are_sharded_by_two_calls(s):
    def loss(m, x, y):
        x, y = s.shard(x), s.shard(y)
        return F.mse_loss(m(x), y) * len(x) / 10

    return run(s, Net(), lambda: [samples(12, step) for step in range(4)], loss)
