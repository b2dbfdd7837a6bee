from ..aimd import AIMD


class Auto(AIMD):
    pass
