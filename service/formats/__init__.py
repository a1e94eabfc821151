"""Bytes to tables: the one decoder for the gateway and the commands."""

from service.formats.batches import BatchDecoder
from service.formats.bodies import decode
from service.formats.files import read_blocks, read_file

__all__ = ["BatchDecoder", "decode", "read_blocks", "read_file"]
