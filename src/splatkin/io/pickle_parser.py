"""Parse a pickle into a tree of plain values, without importing or calling anything that it names.

Python's unpickler calls the functions that a file names and allocates the sizes that it declares, even when its
classes are restricted. This parser only records each requested call as an `ObjectNode`.
"""

import codecs
import pickletools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from splatkin.limits import MAX_PICKLE_OPCODES

# Every class and function that a file may name, under all its names since Python 2.
_ALLOWED_GLOBALS = re.compile(
    r"numpy\.(dtype|ndarray|matrix|matrixlib\.defmatrix\.matrix)"
    r"|numpy\._?core\.(multiarray\._reconstruct|multiarray\.scalar|numeric\._frombuffer)"
    r"|scipy\.sparse\.(_?(csc|csr|coo)\.)?(csc|csr|coo)_(matrix|array)"
    r"|chumpy\.(ch\.Ch|reordering\.Select)"
    r"|(__builtin__|builtins)\.(bytes|object|set)|copy_?reg\._reconstructor|_codecs\.encode"
    r"|collections\.OrderedDict|argparse\.Namespace|torch\.(nn\.parameter\.Parameter|FloatTensor|\w+Storage)"
    r"|torch\.(_utils\._rebuild_(tensor|tensor_v2|parameter)|storage\._load_from_bytes)"
    r"|([\w.]+\.)?(torch_utils\.persistence\._reconstruct_persistent_obj|dnnlib\.(util\.EasyDict|tflib\.network\.Network))"
)
_OPCODES_BY_BYTE = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERAL_OPCODES = re.compile(r"(BIN)?(INT|FLOAT)\d?|LONG\d?|(SHORT_)?(BIN)?(STRING|UNICODE|BYTES)8?|BYTEARRAY8")
_CONSTANTS_BY_OPCODE = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPCODES_THAT_POP_MARK = ("TUPLE", "LIST", "DICT", "APPENDS", "ADDITEMS", "SETITEMS", "POP_MARK")
# A list of numbers in protocols 1 to 5: EMPTY_LIST, a memo opcode, MARK, BINFLOAT or BININT values, and APPENDS.
_NUMBER_LIST = re.compile(rb"\](?:\x94|q.|r.{4})\((?:G.{8}|K.|M.{2}|J.{4}){1,1000}+e", re.DOTALL)


@dataclass(eq=False, repr=False)
class ObjectNode:
    """A placeholder for a class or function, or for the result of calling it."""

    name: str  # Without the module.
    arguments: Any = ()
    state: Any = None


def parse_pickle(stream: Any, storages: list[ObjectNode] | None = None, skipped_keys: Collection[str] = ()) -> Any:
    """Return the tree of the next pickle in `stream`.

    A node for each persistent ID, by which PyTorch refers to tensor data, is appended to `storages`. Without that
    list, persistent IDs raise ValueError.

    In the value of a dictionary key in `skipped_keys`, one node replaces each run of lists of numbers, which then does
    not count toward `MAX_PICKLE_OPCODES`. That requires `stream` to be a memory map.
    """
    stack: list[Any] = []
    marked_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    skipped_node = ObjectNode("skipped list")
    skipped_list_count = 0  # Each has an index in the memo, but no entry.
    is_skipping = False
    for opcode, argument in _iter_opcodes(stream):
        if stack and isinstance(stack[-1], str):
            is_skipping = stack[-1] in skipped_keys
        items: list[Any] = []
        if opcode in _OPCODES_THAT_POP_MARK:
            items = stack
            stack = marked_stacks.pop()
        match opcode:
            case "STOP":
                break
            case "PROTO" | "FRAME" | "POP_MARK" | "READONLY_BUFFER":
                pass
            case "MARK":
                marked_stacks.append(stack)
                stack = []
                if is_skipping and (list_count := _skip_number_lists(stream)):
                    skipped_list_count += list_count
                    stack.append(skipped_node)
            case "POP":
                stack.pop()
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) + skipped_list_count if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo.get(argument, skipped_node) if skipped_list_count else memo[argument])
            case "TUPLE":
                stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = [stack.pop() for _ in range(int(opcode[-1]))]
                stack.append(tuple(reversed(items)))
            case "LIST" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if opcode == "APPEND" else items
                stack[-1].extend(items)
            case "DICT" | "EMPTY_DICT":
                stack.append(_build_dict(items))
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(-2), stack.pop()] if opcode == "SETITEM" else items
                stack[-1].update(_build_dict(items))
            case "GLOBAL":
                stack.append(_make_global_node(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_make_global_node(stack.pop(-2), stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(_make_call_node(stack.pop(-2), stack.pop()))
            case "BINPERSID" if storages is not None:
                stack.append(ObjectNode("storage", stack.pop()))
                storages.append(stack[-1])
            case "BUILD":
                state = stack.pop()
                # The attributes of a PyTorch state dict are only its modules' versions, and are dropped.
                if not isinstance(stack[-1], dict):
                    stack[-1].state = state
            case _ if opcode in _CONSTANTS_BY_OPCODE or _LITERAL_OPCODES.fullmatch(opcode):
                stack.append(_CONSTANTS_BY_OPCODE.get(opcode, argument))
            case _:
                raise ValueError(f"it is not a pickle of plain arrays (unsupported opcode {opcode})")
    return stack.pop()


def _iter_opcodes(stream: Any) -> Iterator[tuple[str, Any]]:
    """Yield each opcode's name and argument. `pickletools.genops` rejects Python 2's protocol 0 arrays as non-ASCII."""
    argument: Any
    for _ in range(MAX_PICKLE_OPCODES):
        try:
            opcode = _OPCODES_BY_BYTE[stream.read(1)]
            if opcode.name == "STRING":
                argument = codecs.escape_decode(stream.readline().rstrip()[1:-1])[0].decode("latin-1")
            else:
                argument = opcode.arg and opcode.arg.reader(stream)
        except (KeyError, ValueError) as error:
            raise ValueError(f"it is truncated, or not a pickle (parse error at byte {stream.tell():,})") from error
        yield opcode.name, argument
    raise ValueError(f"it has too many opcodes (the limit is {MAX_PICKLE_OPCODES:,})")


def _skip_number_lists(stream: Any) -> int:
    """Advance the memory map `stream` past consecutive lists of numbers, and return their count."""
    list_count = 0
    while match := _NUMBER_LIST.match(stream, stream.tell()):
        stream.seek(match.end())
        list_count += 1
    return list_count


def _make_global_node(module: str, name: str) -> ObjectNode:
    qualified_name = ".".join((module, name))
    if not _ALLOWED_GLOBALS.fullmatch(qualified_name):
        raise ValueError(f"it names {qualified_name[:80]!r}, which is not plain data and could run code")
    return ObjectNode(qualified_name.rpartition(".")[2])


def _make_call_node(callee: ObjectNode, arguments: Any) -> ObjectNode | dict[Any, Any]:
    """Return the node for `callee(*arguments)`. Subclasses of dict become plain dicts."""
    name = arguments[0].name if callee.name == "_reconstructor" else callee.name
    if name not in ("OrderedDict", "EasyDict"):
        return ObjectNode(name, arguments)
    pairs = arguments[0] if arguments else []  # Python 2 passes the entries as an argument; Python 3 sets them later.
    entries = _build_dict([item for key, value in pairs for item in (key, value)])
    pairs.clear()  # Otherwise a file could have one long list copied any number of times.
    return entries


def _build_dict(items: list[Any]) -> dict[Any, Any]:
    """Return a dict from `items`, in which keys and values alternate."""
    keys = items[::2]
    for key in keys:
        # Hashing a nested tuple can take exponential time, or overflow the interpreter's stack.
        if not isinstance(key, str | bytes | int | float | None):
            raise ValueError(f"dictionary keys must be strings or numbers, got a {type(key).__name__}")
    return dict(zip(keys, items[1::2], strict=True))
