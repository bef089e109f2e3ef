"""Pickles from the first release, such as a queued submitit job, look for `Selection` here."""

from .._model.selection import Selection as Selection
