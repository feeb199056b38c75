"""Exports ResNet-50 from the Hugging Face hub into a model repository. It needs no config."""

from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

SOURCE = "microsoft/resnet-50"
MODELS = Path(__file__).parent / "models"


def export(repository: Path = MODELS) -> Path:
    model = AutoModelForImageClassification.from_pretrained(SOURCE).eval()
    # The example has two rows, because torch takes a size of 1 to be fixed.
    example = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    shapes = {"pixel_values": {0: torch.export.Dim("batch", max=4)}}
    path = repository / "resnet/1/model.pt2"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes), path)
    return path


if __name__ == "__main__":
    print(f"Wrote {export()}")
