"""A light client for requests that all differ. It sends bytes that were prepared beforehand.

It is for models that answer with their input. Every answer must be a success that carries its
request's id, and a sample is checked in full once the clock has stopped.
"""

from benchmarks.varied.connection import BadAnswer
from benchmarks.varied.load import PROTOCOLS, Varied

__all__ = ["PROTOCOLS", "BadAnswer", "Varied"]
