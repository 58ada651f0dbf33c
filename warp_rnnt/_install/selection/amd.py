from .probe import find_amd_gpus as find_amd_gpus
