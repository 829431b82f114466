"""``save``: arrays into one HDF5 file, which replaces an earlier one only when it is complete."""

import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tilewise import disk
from tilewise.api.files.description import Part, described, version_for
from tilewise.api.files.format import (
    ALONE,
    CHECKSUM,
    SPAN,
    check_manifest_size,
    span_count,
    stored_type,
)
from tilewise.api.files.skeleton import Room, image_of, lay_out
from tilewise.api.files.values import Locator, packed_bytes
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.replicas import require_alike
from tilewise.runtime.tensor import Home, held_boxes
from tilewise.tensors.local import World, check_same, common_home, from_everyone, together, world_of

_Bytes: TypeAlias = Callable[[], Any]

# Bytes of the file that a rank maps into memory at a time.
_WINDOW = 2**24


@within_limits("save")
def save(path: str | os.PathLike[str], arrays: Array | Mapping[str, Array]) -> None:
    """Write arrays to an HDF5 file, with their tiles, charges and symmetry.

    Whatever goes wrong, an earlier file at the same path stays whole. With the ``comm`` option or a
    distributed array, all ranks call this, on a file system that they share.

    Args:
        path: The file.
        arrays: An array, or a mapping from names to arrays.

    Examples:
        >>> tw.save("amplitudes.h5", {"t1": tw.ones((2, 3))})
        >>> tw.load("amplitudes.h5")["t1"].shape
        (2, 3)
    """
    given, parts = disk.as_path(path), list[Part]()
    manifest = json.dumps(_contents(arrays, parts)).encode()
    check_manifest_size(len(manifest), given)
    home = common_home(part.tensor for part in parts)
    _require_agreement(home, manifest, parts)
    whole: dict[str, _Bytes] = {"manifest": lambda: manifest}
    rooms, spread = {"manifest": Room((len(manifest),), np.dtype(np.uint8))}, {}
    for number, part in enumerate(parts):
        boxes, values = part.layout.blocks.pattern.coords.astype("<i8"), f"{number}/values"
        rooms[f"{number}/boxes"] = Room(boxes.shape, boxes.dtype)
        rooms[values] = Room((part.layout.elements,), stored_type(part.tensor.dtype))
        whole[f"{number}/boxes"] = boxes.tobytes
        if part.tensor.spread is None:
            whole[values] = partial(packed_bytes, part)
        else:
            spread[values] = part
    rooms |= {
        f"{name}.crc32": Room((span_count(room.nbytes),), CHECKSUM) for name, room in rooms.items()
    }

    @contextmanager
    def step() -> Iterator[None]:
        with together(home, "tw.save"), disk.reporting("write", given):
            yield

    world, final = world_of(home), disk.followed(given)
    with ExitStack() as stack:
        draft, starts, image = final, {}, None
        with step():
            if world.rank == 0:
                draft = stack.enter_context(disk.drafting(final))
                if spread or sum(room.nbytes for room in rooms.values()) > _WINDOW:
                    starts = lay_out(draft, rooms, version_for(parts))
                else:
                    image, starts = image_of(rooms, version_for(parts))
        name, draft_name, starts = from_everyone(home, (final.name, draft.name, starts))[0]
        # Hosts may mount one directory at different places, so the draft shows if it is the same.
        draft = final.parent / draft_name
        with step():
            if world.rank and not (final.name == name and draft.exists()):
                raise InvalidError(
                    f"all ranks must save to one file, on a file system that they share, but "
                    f"rank {world.rank}'s {final} is not rank 0's file; {ALONE}"
                )
        # Turns, each ending in a close, keep network file systems coherent.
        for turn in range(world.size if spread else 0):
            with step():
                if turn == world.rank:
                    _write_share(draft, starts, spread, reserve=turn == 0)
        with step():
            own = _checksum_share(draft, starts, {name: rooms[name] for name in spread}, world)
        shares = from_everyone(home, own)
        with step():
            if world.rank == 0:
                with draft.open("r+b") as file:
                    _finish(image or file, starts, whole, shares)
                    file.write(image.getbuffer() if image else b"")
                    disk.make_durable(file)
                disk.commit(draft, final)


def _require_agreement(home: Home | None, manifest: bytes, parts: list[Part]) -> None:
    """The ranks must save the same spread arrays, and equal replicated ones."""
    if home is None:
        return
    tensors = [part.tensor for part in parts]
    if any(tensor.comm not in (None, home.comm) for tensor in tensors):
        raise InvalidError("arrays that are spread over different communicators need a file each")
    places = [(tensor.layout.digest, tensor.spread and tensor.spread.serial) for tensor in tensors]
    check_same(home, "tw.save", manifest, places)
    for tensor in tensors:
        if tensor.spread is None:
            require_alike(home.comm, tensor, "an array in tw.save that is not spread")


def _contents(arrays: Any, parts: list[Part]) -> dict[str, Any]:
    if isinstance(arrays, Array):
        return {"array": described(arrays, parts)}
    if not isinstance(arrays, Mapping):
        raise InvalidError(
            f"save takes a tilewise array, or a dict of them, not a {type(arrays).__name__}"
        )
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise InvalidError(f"arrays are saved under strings, and {name!r} is none")
        if not isinstance(array, Array):
            raise InvalidError(f"{name!r} is a {type(array).__name__}, not a tilewise array")
    return {"arrays": {name: described(array, parts) for name, array in arrays.items()}}


def _write_share(
    draft: Path, starts: Mapping[str, int], spread: Mapping[str, Part], reserve: bool
) -> None:
    with draft.open("r+b") as file:
        if reserve and hasattr(os, "posix_fallocate"):
            # Through a mapping, a full disk would be a signal and not an error.
            os.posix_fallocate(file.fileno(), 0, draft.stat().st_size)
        for name, part in spread.items():
            _write_boxes(file, starts[name], part)
        disk.make_durable(file)


def _write_boxes(file: BinaryIO, base: int, part: Part) -> None:
    locator = Locator(part.layout, _WINDOW)
    for corner, values in held_boxes(part.tensor):
        for stretch in locator.stretches(corner, values):
            if stretch.stop - stretch.start == stretch.values.nbytes:
                _write(file, base + stretch.start, stretch.values.tobytes())
                continue
            file.flush()
            first = base + stretch.start - (base + stretch.start) % mmap.ALLOCATIONGRANULARITY
            with mmap.mmap(file.fileno(), base + stretch.stop - first, offset=first) as window:
                stretch.within(window, first - base)[...] = stretch.values


def _checksum_share(
    draft: Path, starts: Mapping[str, int], rooms: Mapping[str, Room], world: World
) -> dict[str, list[int]]:
    """Of this rank's run of each dataset's spans."""
    share: dict[str, list[int]] = {name: [] for name in rooms}
    with draft.open("rb") as file:
        for name, room in rooms.items():
            count = span_count(room.nbytes)
            for span in range(
                count * world.rank // world.size, count * (world.rank + 1) // world.size
            ):
                file.seek(starts[name] + span * SPAN)
                share[name].append(zlib.crc32(file.read(min(SPAN, room.nbytes - span * SPAN))))
    return share


def _finish(
    file: BinaryIO,
    starts: Mapping[str, int],
    whole: Mapping[str, _Bytes],
    shares: list[dict[str, list[int]]],
) -> None:
    """Write the datasets that one rank has whole, and all checksums."""
    sums = {name: [value for share in shares for value in share[name]] for name in shares[0]}
    for name, contents in whole.items():
        data, sums[name] = memoryview(contents()), []
        for start in range(0, len(data), SPAN):
            # A copy, so that the checksum fits even if another thread writes to the array.
            _write(file, starts[name] + start, span := bytes(data[start : start + SPAN]))
            sums[name].append(zlib.crc32(span))
    for name, values in sums.items():
        _write(file, starts[f"{name}.crc32"], np.array(values, CHECKSUM).tobytes())


def _write(file: BinaryIO, position: int, data: bytes | memoryview) -> None:
    file.seek(position)
    file.write(data)
