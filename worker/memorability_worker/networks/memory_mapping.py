"""Memory-mapped access to a safetensors file. The safetensors reader would copy each tensor."""

import json
import mmap
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError

_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


class MemoryMappedTensors:
    """The floating-point tensors of the safetensors file at `path`, by name."""

    def __init__(self, path: Path) -> None:
        try:
            safe_open(path, "numpy")  # Validates the header against the file.
        except (SafetensorError, OSError) as error:
            raise MemorabilityError(
                ErrorCode.WEIGHTS_INVALID, f"{path} is not a safetensors file."
            ) from error
        with path.open("rb") as file:
            self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._data_offset = 8 + int.from_bytes(self._buffer[:8], "little")
        header = json.loads(self._buffer[8 : self._data_offset])
        self._entries = {name: entry for name, entry in header.items() if entry.get("dtype") in _NUMPY_DTYPES}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Array:
        """Return the tensor `name` as float32, without a copy if it is stored as aligned float32."""
        entry = self._entries[name]
        start, end = (self._data_offset + offset for offset in entry["data_offsets"])
        values = np.frombuffer(memoryview(self._buffer)[start:end], _NUMPY_DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return np.require(values, np.float32, "A").reshape(entry["shape"])

    def release_pages(self) -> None:
        """Release the mapped pages from memory. A later access reads them from the file again."""
        self._buffer.madvise(mmap.MADV_DONTNEED)
