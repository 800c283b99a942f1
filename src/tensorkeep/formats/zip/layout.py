"""The structures of a zip file, as PKWARE's APPNOTE lays them out."""

from struct import Struct

# signature, version, flags, method, time and date, CRC, stored size, size, name and extra lengths
LOCAL = Struct("<4sHHHIIIIHH")
LOCAL_MARK = b"PK\x03\x04"

# signature, CRC, stored size, size: after the bytes, where the local header could not know them
DESCRIPTOR = Struct("<4sIII")
DESCRIPTOR_64 = Struct("<4sIQQ")
DESCRIPTOR_MARK = b"PK\x07\x08"

# signature, two versions, flags, method, time and date, CRC, stored size, size, name, extra and
# comment lengths, (disk and attributes,) offset of the local header
CENTRAL = Struct("<4sHHHHIIIIHHH8xI")
CENTRAL_MARK = b"PK\x01\x02"

# signature, (disks,) records on this disk and in all, directory size and offset, comment length
END = Struct("<4s4xHHIIH")
END_MARK = b"PK\x05\x06"

# signature, own size less 12, two versions, (disks,) records twice, directory size and offset
END_64 = Struct("<4sQHH8xQQQQ")
END_64_MARK = b"PK\x06\x06"

# signature, (disk,) offset of END_64, number of disks
LOCATOR = Struct("<4s4xQI")
LOCATOR_MARK = b"PK\x06\x07"

EXTRA = Struct("<2sH")  # the head of an extra field: id and length
EXTRA_64 = b"\x01\x00"
EXTRA_PADDING = b"FB"

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8_NAME = 0x1, 0x8, 0x800
OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: see the zip64 extra field

CHUNK_TABLE = b".chunk_sums"
FIRST_NOTE = b".journal/0"  # of a file that `create` wrote, whose pickle comes last
