"""``save``: arrays into one HDF5 file, which replaces an earlier one only when it is complete."""

import json
import mmap
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewise import disk
from tilewise.api.files.description import Part, described
from tilewise.api.files.format import SPAN, check_manifest_size, span_count, stored_type
from tilewise.api.files.skeleton import Room, lay_out
from tilewise.api.files.values import Locator, packed_bytes
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError, within_limits
from tilewise.tensors.local import World, common_home, from_everyone, held_boxes, together, world_of

# Bytes of the file that a rank maps into memory at a time.
_WINDOW = 2**24


@within_limits("save")
def save(path: str | os.PathLike[str], arrays: Array | Mapping[str, Array]) -> None:
    """Write an array, or arrays by name, to an HDF5 file.

    Whatever goes wrong, and whenever, an earlier file at ``path`` stays whole. With the ``comm``
    option or a spread array, all ranks call this, on a file system that they share.
    """
    given, parts = disk.as_path(path), list[Part]()
    manifest = json.dumps(_contents(arrays, parts)).encode()
    check_manifest_size(len(manifest), given)
    home = common_home(part.tensor for part in parts)
    world = world_of(home)
    tables = {"manifest": np.frombuffer(manifest, np.uint8)}
    rooms = {"manifest": Room((len(manifest),), np.dtype(np.uint8))}
    for number, (tensor, layout) in enumerate(parts):
        boxes = tables[f"{number}/boxes"] = layout.blocks.pattern.coords.astype("<i8", order="C")
        rooms[f"{number}/boxes"] = Room(boxes.shape, boxes.dtype)
        rooms[f"{number}/values"] = Room((layout.elements,), stored_type(tensor.dtype))
    checksums = {
        f"{name}.crc32": Room((span_count(room.nbytes),), np.dtype("<u4"))
        for name, room in rooms.items()
    }

    final, draft, starts = disk.followed(given), None, {}
    try:
        with together(home, "tw.save", manifest), disk.reporting("write", given):
            if world.rank == 0:
                draft = disk.create_beside(final)
                starts = lay_out(draft, rooms | checksums)
        draft, starts = from_everyone(home, (draft, starts))[0]
        assert draft is not None
        # Turns, each ending in a close, keep network file systems coherent.
        for turn in range(world.size):
            with together(home, "tw.save"), disk.reporting("write", given):
                if turn == world.rank:
                    _write_share(draft, starts, tables, parts, world)
        with together(home, "tw.save"), disk.reporting("write", given):
            own = _checksum_share(draft, starts, rooms, world)
        shares = from_everyone(home, own)
        with together(home, "tw.save"), disk.reporting("write", given):
            if world.rank == 0:
                _write_checksums(draft, starts, shares)
                disk.commit(draft, final)
    finally:
        if world.rank == 0 and draft is not None:
            draft.unlink(missing_ok=True)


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
    draft: Path,
    starts: Mapping[str, int],
    tables: Mapping[str, Any],
    parts: list[Part],
    world: World,
) -> None:
    with draft.open("r+b") as file:
        if world.rank == 0:
            if world.size > 1 and hasattr(os, "posix_fallocate"):
                # Through a mapping, a full disk would be a signal and not an error.
                os.posix_fallocate(file.fileno(), 0, draft.stat().st_size)
            for name, table in tables.items():
                _write(file, starts[name], table.tobytes())
        for number, part in enumerate(parts):
            if part.tensor.spread is not None:
                _write_boxes(file, starts[f"{number}/values"], part)
            elif world.rank == 0:
                _write(file, starts[f"{number}/values"], packed_bytes(part).data)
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


def _write_checksums(
    draft: Path, starts: Mapping[str, int], shares: list[dict[str, list[int]]]
) -> None:
    with draft.open("r+b") as file:
        for name in shares[0]:
            sums = np.array([value for share in shares for value in share[name]], "<u4")
            _write(file, starts[f"{name}.crc32"], sums.tobytes())
        disk.make_durable(file)


def _write(file: BinaryIO, position: int, data: bytes | memoryview) -> None:
    file.seek(position)
    file.write(data)
