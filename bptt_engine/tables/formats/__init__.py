"""Bytes to tables: the one decoder for the gateway and the commands."""

from bptt_engine.tables.formats.batches import BatchDecoder
from bptt_engine.tables.formats.bodies import decode
from bptt_engine.tables.formats.files import read_blocks, read_file

__all__ = ["BatchDecoder", "decode", "read_blocks", "read_file"]
