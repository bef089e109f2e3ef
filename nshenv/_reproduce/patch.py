"""A callback pickled by the first release looks for `Limits` here."""

from .._git.patch import Limits as Limits
