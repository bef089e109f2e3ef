"""Records that other tools wrote, one file per tool. What one never held goes into `not_recorded`."""

from typing import Any

from ..._system.errors import NshenvError, describe
from . import stable_pretraining, training_lock
from .conversion import Fields
from .nshtrainer import upgraded as upgraded

# Each has a `NAME`, `recognises(document)` and `convert(document)`. nshtrainer's record is not among them:
# it needs no conversion to validate, and `upgraded` mends it afterwards.
_FORMATS = (training_lock, stable_pretraining)


def convert(document: Any) -> Fields | None:
    """Return the fields of a record, if the document is in one of the known formats."""
    if not isinstance(document, dict):
        return None
    tool = next((tool for tool in _FORMATS if tool.recognises(document)), None)
    if tool is None:
        return None
    try:
        fields: Fields = tool.convert(document)
    except KeyError as error:
        raise NshenvError(f"a {tool.NAME} that lacks the field {error}") from None
    except (TypeError, AttributeError) as error:
        raise NshenvError(f"a {tool.NAME} with a value of the wrong type ({describe(error)})") from None
    return fields
