"""The values in a pickle, found by following its opcodes and not by unpickling it."""

from collections.abc import Iterable
from typing import Any

from .._system.errors import NshenvError
from .objects import Object

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": list, "EMPTY_SET": list}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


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
                stack.append(self._take(_TUPLE_SIZES[opcode]))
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
                stack[-1] = None  # A tensor's storage.
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case _ if argument is not None or opcode in _CONSTANTS:
                stack.append(_CONSTANTS.get(opcode, argument))
            case _:
                raise NshenvError(f"its pickle has the opcode {opcode}, which torch.save does not write")


def values_in(opcodes: Iterable[tuple[str, Any]]) -> Any:
    """Return what a pickle holds, given the name and argument of each of its opcodes."""
    machine = _Machine()
    try:
        for opcode, argument in opcodes:
            machine.step(opcode, argument)
        return machine.stack[-1]
    except (IndexError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise NshenvError("a truncated or damaged checkpoint") from error
