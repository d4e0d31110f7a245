"""Other libraries' calls for the cases of `sparsetile bench`."""

from . import attention, mla, selection
from .timing import Peer

PEERS: dict[str, dict[str, Peer]] = mla.PEERS | selection.PEERS | attention.PEERS
