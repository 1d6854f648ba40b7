"""Is installed as _native where that is not compiled. It offers no kernels, so no model loads."""


class Kernels:
    """Only annotations name it."""


class Segment:
    """Only annotations name it."""


class Model:
    """Only annotations name it."""


class Encoder:
    """Only annotations name it."""


def supported_kernels() -> list[Kernels]:
    return []
