"""The record in a checkpoint, read without torch and without unpickling."""

from pathlib import Path
from typing import Any

from .._regex import regex
from .._system import torch_archive
from .._system.errors import NshenvError
from .objects import Object, as_plain_data

CHECKPOINT_KEY = "nshenv_record"
CHECKPOINT_TAG = "nshenv-record:"
"""Starts the one string that holds the record in a checkpoint."""

STORAGE = "storage"
"""The name of the `Object` that stands for a tensor's data. Its arguments hold its class and its key."""

DISTINCTIVE_FIELDS = frozenset(
    {"captured_at", "python_version", "python_executable", "python_packages", "linux", "hardware", "git"}
)
"""The fields by which a record is known among other data."""

_START_OF_TEXT = CHECKPOINT_TAG.encode() + rb'|\{\s{0,32}"'
_DUMPED_RECORD = regex(r'\{\s*"schema_version": ?[0-9]+,\s*"captured_at"')
_RECORD_KEY = regex(r'"(captured_at|python_version)"\s*:')

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": list, "EMPTY_SET": list}


def is_sharded_checkpoint(path: Path) -> bool:
    """Return whether a path is the folder of one of Lightning's sharded checkpoints."""
    return (path / torch_archive.SHARDED_META).is_file()


def may_hold_record(text: str) -> bool:
    """Return whether text looks like the JSON of a record, or of a config with one in it."""
    return text.startswith("{") and bool(_RECORD_KEY.search(text))


def json_text_in(archive: Path) -> str | None:
    """Return the JSON text that holds a checkpoint's record, if it has one.

    The callback's comes first; then a dumped record under the key `environment`; then the first dumped record;
    then the first dumped config that holds one.
    """
    record = config = None
    for key, value in torch_archive.strings_starting(
        archive, _START_OF_TEXT, (CHECKPOINT_KEY, "environment")
    ):
        if key == CHECKPOINT_KEY and value.startswith(CHECKPOINT_TAG):
            return value.removeprefix(CHECKPOINT_TAG)
        if _DUMPED_RECORD.match(value):
            record = value if key == "environment" else record or value
        elif config is None and may_hold_record(value):
            config = value
    return record or config


class _Machine:
    """pickle's stack machine, with an `Object` in place of every call, and a list in place of tuples and sets."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def _take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())

    def _set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        pairs = zip(flat[::2], flat[1::2], strict=True)
        items = {key: value for key, value in pairs if isinstance(key, str | int)}
        (target.items if isinstance(target, Object) else target).update(items)

    def _append(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], list):
            self.stack[-1].extend(items)

    def step(self, opcode: str, argument: Any) -> None:
        """Do what one opcode says."""
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "TUPLE" | "LIST" | "FROZENSET":
                stack.append(self._take_marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._take(int(opcode[-1])))
            case "APPEND":
                self._append(self._take(1))
            case "APPENDS" | "ADDITEMS":
                self._append(self._take_marked())
            case "SETITEM":
                self._set_items(self._take(2))
            case "SETITEMS":
                self._set_items(self._take_marked())
            case "GLOBAL":
                stack.append(Object(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Object(".".join(self._take(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                stack.append(Object(function.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack[-1] = Object(STORAGE, stack[-1])
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case _ if argument is not None or opcode in _CONSTANTS:
                stack.append(_CONSTANTS.get(opcode, argument))
            case _:
                raise NshenvError(f"its pickle has the opcode {opcode}, which torch.save does not write")


def objects_in(archive: Path) -> Any:
    """Return what a checkpoint's pickle describes, with an `Object` in place of whatever it would call."""
    machine = _Machine()
    try:
        for opcode, argument in torch_archive.opcodes(archive):
            machine.step(opcode, argument)
        return machine.stack[-1]
    except (IndexError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise NshenvError("the checkpoint is truncated or damaged") from error


def plain_data_in(archive: Path) -> Any:
    """Return all but a checkpoint's tensors as JSON's types, for a record that is there as a dict or object."""
    if not torch_archive.strings_among(archive, DISTINCTIVE_FIELDS):
        return {}
    return as_plain_data(objects_in(archive))
