"""Small models, as the files that each format saves."""

import io
import warnings

import torch
from torch.export import Dim

from tests.support.repository import write_model

BATCH = Dim("batch", max=8)


class Affine(torch.nn.Module):
    """2x + 1, if it is in eval mode."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(x) * self.scale + 1


def saved(save, thing, **options):
    with warnings.catch_warnings(action="ignore"):
        save(thing, file := io.BytesIO(), **options)
    return file.getvalue()


def script(source):
    """From the source of `forward`."""
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(type("Model", (torch.nn.Module,), {})())
        module.define(source + "\n")
    return {"model.pt": saved(torch.jit.save, module)}


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return {"model.pt": saved(torch.jit.save, torch.jit.script(module))}


def export(module, *arguments, shapes=None, **keywords):
    """Unless `shapes` says otherwise, every tensor's first axis is BATCH."""
    if shapes is None:
        shapes = torch.export.ShapesCollection()
        for leaf in torch.utils._pytree.tree_leaves((arguments, keywords)):
            if isinstance(leaf, torch.Tensor):
                shapes[leaf] = {0: BATCH}
    return torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)


def exported(*arguments, **keywords):
    return {"model.pt2": saved(torch.export.save, export(*arguments, **keywords))}


def module_of(forward):
    return type("Model", (torch.nn.Module,), {"forward": forward})()


class Loader:
    """Writes models into a running server's repository, and loads them."""

    def __init__(self, server, repository):
        self.server, self.repository, self._count = server, repository, 0

    def __call__(self, files, *config):
        self._count += 1
        write_model(self.repository, name := f"m{self._count}", *config, files=files)
        self.server.load_model(name)
        return Loaded(self.server, name)


class Loaded:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.config = server.model_config(name)

    def __call__(self, inputs, **options):
        outputs = self.server.infer(self.name, inputs, **options).outputs
        return {name: array.tolist() for name, array in outputs.items()}

    def names(self, kind):
        return [tensor["name"] for tensor in self.config[kind]]
