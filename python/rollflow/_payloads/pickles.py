"""Parsing a pickle into inert data. Nothing that it names is imported, looked up or called."""

import io
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollflow.errors import InvalidRequest, TooLarge

# A tensor takes under a hundred.
MAX_OPCODES = 1 << 22
LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Global:
    """A class, a function or a constant that the pickle refers to."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """What unpickling would have called, and the attributes that it would then have set."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def expect(value: Any, kind: Any, what: str) -> Any:
    # Only its type is shown, as a short pickle can hold a value that prints without end.
    if not isinstance(value, kind):
        raise InvalidRequest(f"{what} cannot be of type {type(value).__name__}")
    return value


class Parser:
    """`resolve_global` returns the plain name of an allowed global, and refuses any other."""

    def __init__(self, resolve_global: Callable[[str, str], str]) -> None:
        self.resolve_global = resolve_global
        # For all the pickles of a payload, which may hold others.
        self.opcodes_left = MAX_OPCODES

    def parse(self, stream: io.BytesIO) -> Any:
        """Reads one pickle, and leaves the stream at its end."""
        machine = PickleMachine(self.resolve_global)
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self.opcodes_left -= 1
                if self.opcodes_left < 0:
                    raise TooLarge("the payload has too many parts; send smaller buckets")
                machine.step(opcode.name, argument)
            return machine.stack.pop()
        except InvalidRequest:
            raise
        except (ValueError, LookupError, OverflowError) as error:
            raise InvalidRequest(f"the payload is not a whole pickle: {error!s:.200}") from None


class PickleMachine:
    def __init__(self, resolve_global: Callable[[str, str], str]) -> None:
        self.resolve_global = resolve_global
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """The top of the stack: that many, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("an opcode lacks its operands")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in LITERALS:
                stack.append(argument)
            case _ if opcode in CONSTANTS:
                stack.append(CONSTANTS[opcode])
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                self.marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.take(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                items = self.take(1 if opcode == "APPEND" else None)
                expect(stack[-1], list, "a list").extend(items)
            case "SETITEM" | "SETITEMS":
                items = self.take(2 if opcode == "SETITEM" else None)
                # Hashing a deeply nested tuple would overflow the C stack.
                keys = [expect(key, str, "a key") for key in items[::2]]
                expect(stack[-1], dict, "a dictionary").update(zip(keys, items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ") if opcode == "GLOBAL" else self.take(2)
                expect(module, str, "a module")
                expect(name, str, "a name")
                stack.append(Global(self.resolve_global(module, name)))
            case "REDUCE" | "NEWOBJ":
                constructor, arguments = self.take(2)
                name = expect(constructor, Global, "a constructor").name
                is_dict = not expect(arguments, tuple, "arguments") and name == "OrderedDict"
                stack.append({} if is_dict else Call(name, arguments))
            case "BUILD":
                state = stack.pop()
                # A `state_dict` has attributes beside its items, which say nothing of tensors.
                if isinstance(expect(stack[-1], Call | dict, "an object"), Call):
                    stack[-1].state = state
            case "BINPERSID":
                stack.append(Call("persistent", expect(stack.pop(), tuple, "a storage's id")))
            case _:
                raise InvalidRequest(f"the pickle's opcode {opcode} has no place in a payload")
