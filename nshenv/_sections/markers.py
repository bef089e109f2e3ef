"""Pickles from the first release look for `Kind` here."""

from .._model.markers import Kind as Kind
