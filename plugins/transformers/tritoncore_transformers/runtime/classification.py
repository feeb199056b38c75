"""Models that give a score for each class: of a text, a pair of texts, or an image."""

import io
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps, UnidentifiedImageError

from tritoncore.backend import Array, Batch, Request, ServingError, Tensor, on_host
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.runtime.texts import TextModel, TextOptions, Work
from tritoncore_transformers.values import convert, invalid, strings, texts_of

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_MAX_PIXELS, _MAX_ASPECT = 64_000_000, 200
_IMAGE_CLASSES = 5


class Classes:
    def __init__(self, config: Any) -> None:
        self._labels = strings(config.id2label[index] for index in range(config.num_labels))
        self._independent = (
            config.num_labels == 1 or config.problem_type == "multi_label_classification"
        )

    def outputs(self, logits: Array, top_k: int | None) -> dict[str, Tensor]:
        """Labels and scores come best first, and logits in the model's own order."""
        values = torch.from_numpy(logits)
        scores = values.sigmoid() if self._independent else values.softmax(-1)
        best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
        score = np.take_along_axis(scores.numpy(), best, 1)
        return {"label": self._labels[best], "score": score, "logits": logits}


class TextClassifier(TextModel):
    def __init__(self, loader: Loader) -> None:
        self._network = loader.network(transformers.AutoModelForSequenceClassification)
        config, tokenizer = self._network.config, loader.part(transformers.AutoTokenizer)
        positions = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
        super().__init__(
            loader, self._network, tokenizer, min(tokenizer.model_max_length, positions)
        )
        self._classes = Classes(config)

    def read(self, work: Work) -> None:
        inputs = work.request.inputs
        self.tokenize(work, *(texts_of(inputs, n) for n in ("text", "text_pair") if n in inputs))

    def forward(self, features: dict[str, Any], prompt_length: int) -> torch.Tensor:
        logits: torch.Tensor = self._network(**features).logits
        return logits

    def outputs(self, rows: Array, options: TextOptions) -> dict[str, Tensor]:
        return self._classes.outputs(rows, options.top_k)


class Reranker(TextClassifier):
    """A model of several classes is taken to mean "relevant" by its last."""

    def read(self, work: Work) -> None:
        self.tokenize(work, *(texts_of(work.request.inputs, n) for n in ("query", "document")))

    def outputs(self, rows: Array, options: TextOptions) -> dict[str, Tensor]:
        logits = torch.from_numpy(rows)
        scores = logits.sigmoid() if rows.shape[1] == 1 else logits.softmax(-1)
        return {"score": scores[:, -1:].numpy(), "logit": rows[:, -1:]}


class ImageClassifier:
    def __init__(self, loader: Loader) -> None:
        self._network = loader.network(transformers.AutoModelForImageClassification)
        self._processor = loader.part(transformers.AutoImageProcessor)
        self._classes = Classes(self._network.config)

    def execute(self, requests: Batch) -> None:
        taken: list[tuple[Request, int, list[torch.Tensor]]] = []
        for request in requests:
            try:
                top_k = convert(request.parameters, TextOptions, "parameters").top_k
                images = list(map(self._pixels, on_host(request.inputs["image"]).flat))
                taken.append((request, top_k or _IMAGE_CLASSES, images))
            except ServingError as error:
                request.fail(error)
        if pixels := [image for _, _, images in taken for image in images]:
            batch = torch.cat(pixels).to(self._network.device, self._network.dtype)
            logits = self._network(pixel_values=batch).logits.float().cpu().numpy()
            for request, top_k, _ in taken:
                own, logits = np.split(logits, [request.rows])
                request.respond(self._classes.outputs(own, top_k))

    def _pixels(self, file: bytes) -> torch.Tensor:
        try:
            image = Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS)
            width, height = image.size
            if width * height > _MAX_PIXELS or max(image.size) > _MAX_ASPECT * min(image.size):
                raise invalid(
                    f"the image is {width} by {height}; it may have {_MAX_PIXELS} pixels, and be "
                    f"{_MAX_ASPECT} times as long as it is wide"
                )
            upright = ImageOps.exif_transpose(image).convert("RGB")
        except UnidentifiedImageError:
            raise invalid(f"'image' must be a file in one of {', '.join(_IMAGE_FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise invalid(f"the image cannot be decoded: {error}") from None
        pixels: torch.Tensor = self._processor(upright, return_tensors="pt")["pixel_values"]
        return pixels
