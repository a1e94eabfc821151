"""Bytes to tables: the one decoder for the gateway, the commands and the library."""

from bptt_engine.tables.formats.bodies import BatchDecoder, decode
from bptt_engine.tables.formats.files import read_blocks, read_file

__all__ = ["BatchDecoder", "decode", "read_blocks", "read_file"]
