"""Transfer of arrays between NumPy and PyTorch or CuPy, through the array API."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import copy_to_host, get_array_library, import_optional
from polyad.errors import InputError

# The array libraries whose data stays on its device during a fit.
DEVICE_LIBRARIES = ("torch", "cupy")


@dataclass(frozen=True)
class Device:
    """The library and device of a PyTorch or CuPy array.

    Attributes:
        library: "torch" or "cupy".
        name: PyTorch's device string, such as "cuda:0", or CuPy's device index.
    """

    library: str
    name: str | int

    @classmethod
    def from_array(cls, X: Any, library: str | None = None) -> "Device | None":
        """Return the device of a PyTorch or CuPy array, and None for any other object.

        Args:
            X: Any object.
            library: The library of `X`, if the caller has already identified it.
        """
        library = library or get_array_library(X)
        if library not in DEVICE_LIBRARIES:
            return None
        return cls(library, X.device.id if library == "cupy" else str(X.device))

    @classmethod
    def from_torch_name(cls, name: str) -> "Device":
        """Return the PyTorch device `name`, such as "cuda" or "cuda:1".

        Raises:
            InputError: If PyTorch cannot allocate an array on it.
        """
        try:
            import_optional("torch").zeros(1, device=name)
        except (AssertionError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"The device {name!r} cannot be used: {cause}") from error
        return cls("torch", name)

    @property
    def namespace(self) -> Any:
        """The library's array API namespace, from `array_api_compat`."""
        return import_optional(f"array_api_compat.{self.library}")

    def activate_device(self) -> AbstractContextManager[Any]:
        """Return the context manager in which to compute on this device.

        For CuPy it makes the device current in this thread. For PyTorch it disables autocasting,
        which would lower the precision.
        """
        if self.library == "cupy":
            return import_optional("cupy").cuda.Device(self.name)  # type: ignore[no-any-return]
        device_type = str(self.name).partition(":")[0]
        torch = import_optional("torch")
        return torch.autocast(device_type, enabled=False)  # type: ignore[no-any-return]

    def copy_to_device(self, values: Array) -> Any:
        """Copy a NumPy array to this device, in C order and native byte order."""
        device = self.name
        if self.library == "cupy":
            device = import_optional("cupy").cuda.Device(self.name)
        native_values = np.array(values, values.dtype.newbyteorder("="), order="C")
        return self.namespace.asarray(native_values, device=device, copy=True)

    def copy_to_host(self, values: Any) -> Array:
        """Copy an array on this device to a NumPy array."""
        return np.asarray(copy_to_host(values, self.library))
