"""Where the benchmark's tensors live."""

from collections.abc import Callable

import torch

import ucc_rs

from ..errors import CommandError, first_line


class Tensors:
    def __init__(self, device: str, shared: bool, local_rank: int) -> None:
        self._shared = shared
        self.device = torch.device(device)
        if device != "cpu":
            found = torch.accelerator.current_accelerator(check_available=True)
            if found is None or found.type != device:
                raise CommandError(f"--device: this PyTorch finds no {device} device")
            index = local_rank % torch.accelerator.device_count()
            torch.accelerator.set_device_index(index)
            self.device = torch.device(device, index)

    def zeros(self, elements: int, dtype: torch.dtype) -> torch.Tensor:
        try:
            if self._shared:
                return ucc_rs.empty(elements, dtype=dtype).zero_()
            return torch.zeros(elements, dtype=dtype, device=self.device)
        except (RuntimeError, MemoryError) as error:
            raise CommandError(f"no room for {elements} elements: {first_line(error)}") from error

    def synchronized(self, call: Callable[[], object]) -> Callable[[], object]:
        """`call`, followed by a synchronisation with the device."""
        if self.device.type == "cpu":
            return call

        def call_and_wait() -> None:
            call()
            torch.accelerator.synchronize()

        return call_and_wait
