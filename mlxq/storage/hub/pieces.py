"""Dividing a streamed model into the byte ranges that are requested.

Every pass reads a model block by block, but reads a block's tensors in another order than they are
stored. So a block is fetched in large pieces that span many tensors, and is kept until it is done.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from mlxq.storage.hub.ranges import ByteRange
from mlxq.tensor.names import block_of, kind_of, natural_key

_MOST_PIECE_BYTES = 1 << 26
_LEAST_PIECES = 4
_MOST_SHARE_ON_DISK = 1 / 5
_BLOCKS_ON_DISK = 3
# A little of the previous block is still being read when the next one is entered.
_LEAST_BLOCKS_ON_DISK = 1.25


@dataclass(frozen=True)
class RemoteTensor:
    name: str
    place: ByteRange


@dataclass(eq=False)
class Group:
    """Pieces that are read at about the same time: a block, or some tensors of one kind."""

    name: str
    nbytes: int
    pieces: list["Piece"] = field(default_factory=list)
    neighbours: list["Group"] = field(default_factory=list)


@dataclass(eq=False)
class Piece:
    """The range of one request, and the kinds of tensor in it."""

    place: ByteRange
    kinds: set[str]
    group: Group


def _largest_block(tensors: Sequence[RemoteTensor]) -> int:
    blocks: Counter[str] = Counter()
    for tensor in tensors:
        if block_of(tensor.name) != tensor.name:
            blocks[block_of(tensor.name)] += tensor.place.nbytes
    return max(blocks.values(), default=0)


def spool_bytes(tensors: Sequence[RemoteTensor]) -> int:
    """Return the disk space for a few blocks and the largest tensor.

    It is at most a fifth of the model, unless one block needs more.
    """
    sizes = [tensor.place.nbytes for tensor in tensors]
    block = _largest_block(tensors)
    wanted = min(_BLOCKS_ON_DISK * block + max(sizes, default=0), _MOST_SHARE_ON_DISK * sum(sizes))
    return int(max(wanted, _LEAST_BLOCKS_ON_DISK * block))


def piece_bytes(room: int) -> int:
    return max(1, min(_MOST_PIECE_BYTES, room // _LEAST_PIECES))


def _group(name: str, tensors: Sequence[RemoteTensor], most_bytes: int) -> Group:
    group = Group(name, sum(tensor.place.nbytes for tensor in tensors))
    for tensor in tensors:
        file, start, stop = tensor.place.file, tensor.place.start, tensor.place.stop
        while start < stop:
            last = group.pieces[-1].place if group.pieces else None
            adjoins = last and (last.file, last.stop) == (file, start) and last.nbytes < most_bytes
            if not adjoins:
                group.pieces.append(Piece(ByteRange(file, start, start), set(), group))
            piece = group.pieces[-1]
            start = min(stop, piece.place.start + most_bytes)
            piece.place = replace(piece.place, stop=start)
            piece.kinds.add(kind_of(tensor.name))
    return group


def divide(tensors: Sequence[RemoteTensor], room: int) -> list[Piece]:
    """Divide the tensors into pieces, for a spool of `room` bytes.

    If a block does not fit there, a piece with several kinds of tensor would be fetched once for
    each. Each kind of a block is then a group of its own, in the order of its experts.
    """
    by_block = _largest_block(tensors) <= room
    members = defaultdict(list)
    for tensor in sorted(tensors, key=lambda x: x.place if by_block else natural_key(x.name)):
        block = block_of(tensor.name)
        members[block if by_block else f"{block} {kind_of(tensor.name)}"].append(tensor)
    names = sorted(members, key=natural_key)
    groups = [_group(name, members[name], piece_bytes(room)) for name in names]
    for earlier, later in pairwise(groups):
        if by_block and kind_of(earlier.name) == kind_of(later.name):
            earlier.neighbours.append(later)
            later.neighbours.append(earlier)
    return [piece for group in groups for piece in group.pieces]
