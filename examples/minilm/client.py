"""Ranks sentences by how close their meaning is to the first one."""

import argparse

import numpy as np
import tritonclient.http as triton

SENTENCES = [
    "The server answers in under a millisecond.",
    "Simmer the onions until they are soft.",
    "Responses come back very quickly.",
    "The train to the coast leaves at noon.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--model", default="embed", choices=["embed", "embed_bls"])
    options = parser.parse_args()

    text = triton.InferInput("text", [len(options.sentences), 1], "BYTES")
    text.set_data_from_numpy(np.array(options.sentences, object).reshape(-1, 1))
    with triton.InferenceServerClient(options.url) as client:
        embeddings = client.infer(options.model, [text]).as_numpy("embedding")

    similarities = embeddings @ embeddings[0]
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:5.2f}  {options.sentences[index]}")


if __name__ == "__main__":
    main()
