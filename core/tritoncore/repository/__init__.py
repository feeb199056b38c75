"""What is on disk, what should be loaded, and loading and swapping it.

`Repository` (manager.py) answers look-ups and control requests. Start-up, polling and explicit
loads all end in `Loader.load`, which reads a `Revision` of a model from its `ModelStore`.
`Rollouts` then opens a `LoadedVersion` for each version that changed, and switches the model's
`Entry` over to them.
"""

from tritoncore.repository.manager import Repository

__all__ = ["Repository"]
