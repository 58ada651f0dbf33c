"""A Library that sends CPU tensors through the GPU launcher, to an emulated driver."""

import torch

from warp_rnnt._library import Library


class EmulatedLibrary(Library):
    """The engine treats it as a GPU's. Only what it would ask of torch.cuda is replaced."""

    indices_are_on_host = False  # All tensors are the CPU's, so a test must say.

    def __init__(self, cdll, gpu_index):
        super().__init__(cdll, torch.device("cpu"))
        self.on_gpu, self.gpu_index, self.allocations = True, gpu_index, []

    def current_stream(self, gpu_index):
        return 0

    def is_capturing(self):
        return False

    def synchronize(self, device):
        """An emulated kernel has ended when its launch returns."""

    def allocate_pinned(self, size):
        self.allocations.append(torch.zeros(size, dtype=torch.uint8, device="cpu"))
        return self.allocations[-1].data_ptr()

    def place_indices(self, indices, capturing):
        indices, fields, _ = super().place_indices(indices, capturing)
        return indices, fields, self.indices_are_on_host
