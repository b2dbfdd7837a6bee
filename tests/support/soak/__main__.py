import sys

from .run import parse_arguments, soak

sys.exit("\n".join(soak(**vars(parse_arguments())).faults) or None)
