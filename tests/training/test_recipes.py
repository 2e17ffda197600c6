"""Each recipe of docs/guides/training.md gives one process's results."""

import json
import sys

import pytest
from pages import blocks

RUNNER = """
import json, torch, gpupin
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.predict = torch.nn.Embedding(9, 9)
    def forward(self, rays):
        return self.layers(rays)
    render, get_params = forward, torch.nn.Module.parameters

torch.set_default_dtype(torch.float64)
results = []
for recipe in json.load(open("recipes.json")):
    job = gpupin.init(seed=0)
    dataset, series = TensorDataset(torch.randn(133, 3), torch.randn(133, 1)), torch.randn(21, 7, 3)
    tokens = torch.randint(9, (29, 6))
    labels = tokens.roll(1, 1).masked_fill(torch.arange(6) > torch.randint(6, (29, 1)), -100)
    model = gpupin.parallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader, text_loader = (gpupin.shard(DataLoader(data, 12)) for data in (dataset, TensorDataset(tokens, labels)))
    (x, y), scaler, mean_error = gpupin.shard(dataset[:7]), None, 0
    exec(recipe)
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    results.append([mean_error, *torch.cat([t.flatten() for t in (*model.parameters(), *gradients)]).tolist()])
job.print(json.dumps(results))
"""


@pytest.mark.slow
def test_every_recipe_on_three_ranks(host):
    recipes = [
        text for kind, text in blocks("docs/guides/training.md") if kind == "python" and "launch(" not in text
    ]
    host.script(json.dumps(recipes), "recipes.json")
    script = host.script(RUNNER)
    alone = host.call(sys.executable, script, CUDA_VISIBLE_DEVICES="")
    ranks = host.gpupin("launch", "--cpu", "--nproc", "3", script)
    expected, found = (json.loads(run.stdout.splitlines()[-1]) for run in (alone, ranks))
    assert len(found) == len(recipes) > 5
    for recipe, mine, theirs in zip(recipes, found, expected, strict=True):
        assert mine == pytest.approx(theirs, abs=1e-9), recipe
    assert "UserWarning" not in ranks.stderr
    assert alone.stdout.splitlines()[0] in ranks.stdout
