from .targets import driver_floor as driver_floor
