"""Answers a question from a few notes: embed, rerank, then generate."""

import sys

import numpy as np
import requests
from openai import OpenAI

URL = "http://127.0.0.1:8000/v1"
NOTES = ["The bakery opens at 7 am.", "The library opens at 10 am.", "Parking is free on Sundays."]
client, question = OpenAI(base_url=URL, api_key="unused"), sys.argv[1]

found = client.embeddings.create(
    model="sentence-transformers/all-MiniLM-L6-v2", input=[question, *NOTES]
)
asked, *notes = np.array([each.embedding for each in found.data])
near = [NOTES[index] for index in np.argsort(-(notes @ asked))[:2]]
ranked = requests.post(f"{URL}/rerank", json={"query": question, "documents": near}).json()
prompt = f"{near[ranked['results'][0]['index']]}\n\nFrom the text above: {question}"

messages = [{"role": "user", "content": prompt}]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
options = {"temperature": 0, "max_tokens": 30, "stream": True}
for chunk in client.chat.completions.create(model=model, messages=messages, **options):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
