from machines.fixtures import *  # noqa: F403
